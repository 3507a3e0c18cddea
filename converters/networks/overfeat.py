"""Sermanet et al. 2013: no LRN, and pooling windows that don't overlap."""

from torch import nn

from cnnreg.converters.networks.layers import conv, fully_connected
from cnnreg.converters.networks.network import Network


def build(name: str, classes: int) -> Network:
    if name == "overfeat-fast":
        features = nn.Sequential(
            *(*conv(3, 96, 11, stride=4, pad=0), nn.MaxPool2d(2)),
            *(*conv(96, 256, 5, pad=0), nn.MaxPool2d(2)),
            *conv(256, 512, 3),
            *conv(512, 1024, 3),
            *(*conv(1024, 1024, 3), nn.MaxPool2d(2)),
        )
        classifier = fully_connected(1024 * 6 * 6, 3072, 4096, classes)
    else:
        features = nn.Sequential(
            *(*conv(3, 96, 7, stride=2, pad=0), nn.MaxPool2d(3)),
            *(*conv(96, 256, 7, pad=0), nn.MaxPool2d(2)),
            *conv(256, 512, 3),
            *conv(512, 512, 3),
            *conv(512, 1024, 3),
            *(*conv(1024, 1024, 3), nn.MaxPool2d(3)),
        )
        classifier = fully_connected(1024 * 5 * 5, 4096, 4096, classes)
    return Network({"features": features, "flatten": nn.Flatten(), "classifier": classifier})
