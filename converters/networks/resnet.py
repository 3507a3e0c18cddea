"""He et al. 2015: the residual networks for ImageNet and CIFAR-10, and their plain twins."""

from torch import nn

from cnnreg.converters.networks.layers import PaddedShortcut, Residual, named, relu
from cnnreg.converters.networks.network import Network

_IMAGENET_BLOCKS = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}

Convolution = tuple[int, int, int]  # outputs, kernel, stride


def build(name: str, classes: int, shortcut: str | None = None, stride_on: str | None = None) -> Network:
    """Without `shortcut` the network is plain; with `stride_on` its blocks are bottlenecks."""
    depth = int("".join(filter(str.isdigit, name)))
    cifar = name.endswith("-cifar")
    inputs, kernel, stride = (16, 3, 1) if cifar else (64, 7, 2)
    counts = ((depth - 2) // 6,) * 3 if cifar else _IMAGENET_BLOCKS[depth]
    widths = [inputs * 2**stage for stage in range(len(counts))]

    stages = {**_conv_bn(1, 3, (inputs, kernel, stride)), "relu": relu()}
    if not cifar:
        stages["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for number, (width, count) in enumerate(zip(widths, counts, strict=True), start=1):
        stages[f"layer{number}"] = stage = nn.Sequential()
        for index in range(count):
            stride = 2 if number > 1 and index == 0 else 1
            convolutions = _bottleneck(width, stride, stride_on) if stride_on else _basic(width, stride)
            stage.append(_block(inputs, convolutions, stride, shortcut))
            inputs = convolutions[-1][0]
    head = {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(inputs, classes)}
    return Network(stages | head)


def _basic(width: int, stride: int) -> list[Convolution]:
    return [(width, 3, stride), (width, 3, 1)]


def _bottleneck(width: int, stride: int, stride_on: str) -> list[Convolution]:
    """The paper strides on the first 1×1; torchvision, and so the published weights, on the 3×3."""
    first, second = (stride, 1) if stride_on == "1x1" else (1, stride)
    return [(width, 1, first), (width, 3, second), (4 * width, 1, 1)]


def _block(inputs: int, convolutions: list[Convolution], stride: int, shortcut: str | None) -> nn.Module:
    branch: dict[str, nn.Module] = {}
    outputs = inputs
    for number, convolution in enumerate(convolutions, start=1):
        branch |= {**_conv_bn(number, outputs, convolution), f"relu{number}": relu()}
        outputs = convolution[0]
    if shortcut is None:
        return named(**branch)
    branch.popitem()  # the last ReLU comes after the addition
    return Residual(branch, _shortcut(shortcut, inputs, outputs, stride))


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
