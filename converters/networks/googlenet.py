"""Szegedy et al. 2014 (`googlenet-2014`), and torchvision's form, which has published weights.

That form has batch normalisation in place of LRN, and 3×3 kernels in its "5×5" branches.
"""

from collections.abc import Callable
from functools import partial

from torch import nn

from cnnreg.converters.networks.layers import Inception, ceil_pool, conv_bn, named, relu
from cnnreg.converters.networks.network import Network

Unit = Callable[..., nn.Sequential]

_MODULES = {  # inputs; 1×1; reduction and 3×3; reduction and 5×5; pool projection
    "3a": (192, 64, 96, 128, 16, 32, 32),
    "3b": (256, 128, 128, 192, 32, 96, 64),
    "4a": (480, 192, 96, 208, 16, 48, 64),
    "4b": (512, 160, 112, 224, 24, 64, 64),
    "4c": (512, 128, 128, 256, 24, 64, 64),
    "4d": (512, 112, 144, 288, 32, 64, 64),
    "4e": (528, 256, 160, 320, 32, 128, 128),
    "5a": (832, 256, 160, 320, 32, 128, 128),
    "5b": (832, 384, 192, 384, 48, 128, 128),
}


def build(name: str, classes: int) -> Network:
    paper = name == "googlenet-2014"
    unit: Unit = _conv if paper else partial(conv_bn, eps=1e-3)

    def modules(*names: str) -> dict[str, nn.Module]:
        return {f"inception{name}": _inception(unit, 5 if paper else 3, _MODULES[name]) for name in names}

    def auxiliary(inputs: int) -> nn.Sequential:
        return named(
            pool=nn.AvgPool2d(5, 3) if paper else nn.AdaptiveAvgPool2d(4),
            conv=unit(inputs, 128, 1),
            flatten=nn.Flatten(),
            fc1=nn.Linear(128 * 4 * 4, 1024),
            relu=relu(),
            dropout=nn.Dropout(0.7),
            fc2=nn.Linear(1024, classes),
        )

    return Network(
        {
            **stem(unit, lrn=paper),
            **modules("3a", "3b"),
            "maxpool3": ceil_pool(),
            **modules("4a", "4b", "4c", "4d", "4e"),
            "maxpool4": ceil_pool(3 if paper else 2),
            **modules("5a", "5b"),
            "avgpool": nn.AdaptiveAvgPool2d(1),
            "flatten": nn.Flatten(),
            "dropout": nn.Dropout(0.4 if paper else 0.2),
            "fc": nn.Linear(1024, classes),
        },
        auxiliary={"aux1": ("inception4a", auxiliary(512)), "aux2": ("inception4d", auxiliary(528))},
    )


def stem(unit: Unit, lrn: bool) -> dict[str, nn.Module]:
    def normalisation(name: str) -> dict[str, nn.Module]:
        return {name: nn.LocalResponseNorm(5, alpha=1e-4, beta=0.75, k=1)} if lrn else {}

    return {
        "conv1": unit(3, 64, 7, stride=2),
        "maxpool1": ceil_pool(),
        **normalisation("lrn1"),
        "conv2": unit(64, 64, 1),
        "conv3": unit(64, 192, 3),
        **normalisation("lrn2"),
        "maxpool2": ceil_pool(),
    }


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return named(conv=nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2), relu=relu())


def _inception(unit: Unit, large_kernel: int, widths: tuple[int, ...]) -> Inception:
    inputs, one, reduce_three, three, reduce_five, five, projection = widths
    return Inception(
        {
            "branch1": unit(inputs, one, 1),
            "branch2": nn.Sequential(unit(inputs, reduce_three, 1), unit(reduce_three, three, 3)),
            "branch3": nn.Sequential(unit(inputs, reduce_five, 1), unit(reduce_five, five, large_kernel)),
            "branch4": nn.Sequential(nn.MaxPool2d(3, 1, 1), unit(inputs, projection, 1)),
        }
    )
