"""Krizhevsky et al. 2012, and the one-tower form of 2014 that has published weights."""

from torch import nn

from cnnreg.converters.networks.layers import alexnet_lrn, conv, fully_connected, relu
from cnnreg.converters.networks.network import Network


def build(name: str, classes: int) -> Network:
    features, classifier = _two_towers(classes) if name == "alexnet-2012" else _one_tower(classes)
    return Network({"features": features, "flatten": nn.Flatten(), "classifier": classifier})


def _two_towers(classes: int) -> tuple[nn.Sequential, nn.Sequential]:
    features = nn.Sequential(
        *(*conv(3, 96, 11, stride=4, pad=0), alexnet_lrn(), nn.MaxPool2d(3, 2)),
        *(*conv(96, 256, 5, groups=2), alexnet_lrn(), nn.MaxPool2d(3, 2)),
        *conv(256, 384, 3),
        *conv(384, 384, 3, groups=2),
        *(*conv(384, 256, 3, groups=2), nn.MaxPool2d(3, 2)),
    )
    return features, fully_connected(256 * 6 * 6, 4096, 4096, classes)


def _one_tower(classes: int) -> tuple[nn.Sequential, nn.Sequential]:
    features = nn.Sequential(
        *(*conv(3, 64, 11, stride=4, pad=2), nn.MaxPool2d(3, 2)),
        *(*conv(64, 192, 5), nn.MaxPool2d(3, 2)),
        *conv(192, 384, 3),
        *conv(384, 256, 3),
        *(*conv(256, 256, 3), nn.MaxPool2d(3, 2)),
    )
    classifier = nn.Sequential(
        *(nn.Dropout(0.5), nn.Linear(256 * 6 * 6, 4096), relu()),
        *(nn.Dropout(0.5), nn.Linear(4096, 4096), relu()),
        nn.Linear(4096, classes),
    )
    return features, classifier
