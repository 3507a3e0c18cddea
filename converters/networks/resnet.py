"""He et al. 2015: the residual networks for ImageNet and CIFAR-10, and their plain twins."""

from itertools import pairwise

from torch import nn

from cnnreg.converters.catalogue import lookup
from cnnreg.converters.networks.layers import PaddedShortcut, Residual, named, relu
from cnnreg.converters.networks.network import Network

# Blocks in each stage. Three stages make a CIFAR network, whose depth is 6n + 2.
_BLOCKS = {
    **dict.fromkeys(("resnet18", "plain18"), (2, 2, 2, 2)),
    **dict.fromkeys(("resnet34", "plain34", "resnet50"), (3, 4, 6, 3)),
    "resnet101": (3, 4, 23, 3),
    "resnet152": (3, 8, 36, 3),
    **{f"{kind}{6 * n + 2}-cifar": (n, n, n) for kind in ("resnet", "plain") for n in (3, 5, 7, 9, 18, 200)},
}

Convolution = tuple[int, int, int]  # outputs, kernel, stride


def build(name: str, classes: int, shortcut: str | None = None, stride_on: str | None = None) -> Network:
    """Without `shortcut` the network is plain; with `stride_on` its blocks are bottlenecks."""
    if lookup(name).data_set == "imagenet":
        inputs, stages = 64, _conv_bn(1, 3, (64, 7, 2)) | {"relu": relu(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    else:
        inputs, stages = 16, _conv_bn(1, 3, (16, 3, 1)) | {"relu": relu()}

    width = inputs
    for number, count in enumerate(_BLOCKS[name], start=1):
        stages[f"layer{number}"] = stage = nn.Sequential()
        for index in range(count):
            stride = 2 if number > 1 and index == 0 else 1
            convolutions = _bottleneck(width, stride, stride_on) if stride_on else _basic(width, stride)
            stage.append(_block(inputs, convolutions, stride, shortcut))
            inputs = convolutions[-1][0]
        width *= 2
    head = {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(inputs, classes)}
    return Network(stages | head)


def _basic(width: int, stride: int) -> list[Convolution]:
    return [(width, 3, stride), (width, 3, 1)]


def _bottleneck(width: int, stride: int, stride_on: str) -> list[Convolution]:
    """The paper strides on the first 1×1; torchvision, and so the published weights, on the 3×3."""
    first, second = (stride, 1) if stride_on == "1x1" else (1, stride)
    return [(width, 1, first), (width, 3, second), (4 * width, 1, 1)]


def _block(inputs: int, convolutions: list[Convolution], stride: int, shortcut: str | None) -> nn.Module:
    """Convolutions with a ReLU between each two. The last ReLU follows the shortcut's addition, if any."""
    branch = _conv_bn(1, inputs, convolutions[0])
    for number, ((outputs, _, _), convolution) in enumerate(pairwise(convolutions), start=1):
        branch[f"relu{number}"] = relu()
        branch |= _conv_bn(number + 1, outputs, convolution)
    if shortcut is None:
        return named(**branch, **{f"relu{len(convolutions)}": relu()})
    return Residual(branch, _shortcut(shortcut, inputs, convolutions[-1][0], stride))


def _shortcut(option: str, inputs: int, outputs: int, stride: int) -> nn.Module:
    if inputs == outputs and option != "C":
        return nn.Identity()
    if option == "A":
        return PaddedShortcut(stride, outputs - inputs)
    return nn.Sequential(*_conv_bn(0, inputs, (outputs, 1, stride)).values())


def _conv_bn(number: int, inputs: int, convolution: Convolution) -> dict[str, nn.Module]:
    outputs, kernel, stride = convolution
    return {
        f"conv{number}": nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        f"bn{number}": nn.BatchNorm2d(outputs),
    }
