"""The networks as torch modules, a file per paper. `cnnreg.converters.catalogue` has their facts."""

from collections.abc import Callable, Mapping

from cnnreg.converters.catalogue import CATALOGUE, HIDDEN, lookup
from cnnreg.converters.networks import (
    alexnet,
    bn_inception,
    googlenet,
    lenet,
    maxout,
    nin,
    overfeat,
    resnet,
    vgg,
    zfnet,
)
from cnnreg.converters.networks.network import Network
from cnnreg.converters.networks.preprocessing import Normalize

__all__ = ["CATALOGUE", "Network", "build"]

_BUILDERS: dict[str, Callable[..., Network]] = {
    "lenet": lenet.build,
    "alexnet": alexnet.build,
    "maxout": maxout.build,
    "nin": nin.build,
    "overfeat": overfeat.build,
    "zfnet": zfnet.build,
    "vgg": vgg.build,
    "googlenet": googlenet.build,
    "bn_inception": bn_inception.build,
    "resnet": resnet.build,
}


def build(name: str, classes: int | None = None, options: Mapping[str, str] | None = None) -> Network:
    """A network of the catalogue, with its usual preprocessing and torch's default initialisation."""
    entry = lookup(name)
    keywords = {option.replace("-", "_"): value for option, value in entry.options(options).items()}
    hidden = keywords.pop(HIDDEN, None)
    network = _BUILDERS[entry.family](name, classes or entry.classes, **keywords)
    if hidden:
        network.add_hidden([int(width) for width in hidden.split(",")])
    network.preprocess = Normalize(entry.preprocessing.mean, entry.preprocessing.std)
    return network
