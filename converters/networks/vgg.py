"""Simonyan and Zisserman 2014, configurations A to E, and torchvision's forms with batch normalisation."""

from torch import nn

from cnnreg.converters.networks.layers import alexnet_lrn, fully_connected, relu
from cnnreg.converters.networks.network import Network

_WIDTHS = (64, 128, 256, 512, 512)
_KERNELS = {  # of each stage's convolutions
    "vgg11": ([3], [3], [3, 3], [3, 3], [3, 3]),
    "vgg13": ([3, 3], [3, 3], [3, 3], [3, 3], [3, 3]),
    "vgg16c": ([3, 3], [3, 3], [3, 3, 1], [3, 3, 1], [3, 3, 1]),
    "vgg16": ([3, 3], [3, 3], [3, 3, 3], [3, 3, 3], [3, 3, 3]),
    "vgg19": ([3, 3], [3, 3], [3, 3, 3, 3], [3, 3, 3, 3], [3, 3, 3, 3]),
}


def build(name: str, classes: int) -> Network:
    configuration, _, normalisation = name.partition("-")
    features, inputs = nn.Sequential(), 3
    for width, kernels in zip(_WIDTHS, _KERNELS[configuration], strict=True):
        for kernel in kernels:
            features.append(nn.Conv2d(inputs, width, kernel, padding=kernel // 2))
            if normalisation == "bn":
                features.append(nn.BatchNorm2d(width))
            features.append(relu())
            if normalisation == "lrn" and inputs == 3:
                features.append(alexnet_lrn())
            inputs = width
        features.append(nn.MaxPool2d(2))
    classifier = fully_connected(512 * 7 * 7, 4096, 4096, classes)
    return Network({"features": features, "flatten": nn.Flatten(), "classifier": classifier})
