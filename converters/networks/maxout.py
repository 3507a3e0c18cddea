"""Goodfellow et al. 2013, in the authors' pylearn2 configurations. There is no ReLU."""

from torch import nn

from cnnreg.converters.networks.layers import Maxout, UnscaledDropout, ceil_pool
from cnnreg.converters.networks.network import Network


def build(name: str, classes: int) -> Network:
    if name == "maxout-mnist":
        features = nn.Sequential(
            *(UnscaledDropout(0.2), *_maxout(1, 48, pieces=2, kernel=8, pad=0), ceil_pool(4)),
            *(nn.Dropout(0.5), *_maxout(48, 48, pieces=2, kernel=8, pad=3), ceil_pool(4)),
            *(nn.Dropout(0.5), *_maxout(48, 24, pieces=4, kernel=5, pad=3), ceil_pool(2)),
        )
        classifier = nn.Sequential(nn.Dropout(0.5), nn.Linear(24 * 3 * 3, classes))
    else:
        features = nn.Sequential(
            *(UnscaledDropout(0.2), *_maxout(3, 96, pieces=2, kernel=8, pad=4), ceil_pool(4)),
            *(nn.Dropout(0.5), *_maxout(96, 192, pieces=2, kernel=8, pad=3), ceil_pool(4)),
            *(nn.Dropout(0.5), *_maxout(192, 192, pieces=2, kernel=5, pad=3), ceil_pool(2)),
        )
        classifier = nn.Sequential(
            *(nn.Dropout(0.5), nn.Linear(192 * 5 * 5, 500 * 5), Maxout(5)),
            *(nn.Dropout(0.5), nn.Linear(500, classes)),
        )
    return Network({"features": features, "flatten": nn.Flatten(), "classifier": classifier})


def _maxout(inputs: int, units: int, pieces: int, kernel: int, pad: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, units * pieces, kernel, padding=pad), Maxout(pieces)]
