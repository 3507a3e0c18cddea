"""A network's feature maps: their names, where they look, and their values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor, nn

from cnnreg.converters.geometry import Map, after, input_map
from cnnreg.converters.networks import Network
from cnnreg.converters.networks.layers import Inception, Maxout, Residual
from cnnreg.converters.networks.network import flatten
from cnnreg.errors import UsageError, listing

Named = tuple[str, nn.Module]

# These belong to the convolution before them: its maps are what comes out of them.
_FINISHES = (nn.BatchNorm2d, nn.ReLU, Maxout)


@dataclass(frozen=True)
class Layer:
    name: str
    source: str  # the module that gives its maps, such as a convolution's ReLU
    map: Map  # for an image of the network's crop

    def check_maps(self, maps: Sequence[int]) -> None:
        if wrong := [number for number in maps if not 0 <= number < self.map.channels]:
            raise UsageError(f"{self.name} has maps 0 to {self.map.channels - 1}, and no map {wrong[0]}")


def find_layer(network: Network, crop: int, name: str | None = None) -> Layer:
    """A module by its name, or the end of a stage.

    By default, the deepest that sees half a crop at most: its maps respond to parts of objects.
    """
    steps = list(_walk(_trunk(network), input_map(network, crop)))
    outermost = network.layers()
    main = {
        key: map
        for key, module, map in steps
        if key in outermost and isinstance(module, nn.Conv2d | Residual | Inception)
    }
    if name is None:
        name = [key for key, map in main.items() if map.field <= crop / 2][-1]
    within = [at for at, (key, _, _) in enumerate(steps) if f"{key}.".startswith(f"{name}.")]
    if not within:
        raise UsageError(
            f"no layer with feature maps is called {name!r}; the main ones are {listing(main, 60)}"
        )
    at = within[-1]
    if isinstance(steps[at][1], nn.Conv2d):
        at += len(list(takewhile(lambda step: isinstance(step[1], _FINISHES), steps[at + 1 :])))
    return Layer(name, steps[at][0], steps[at][2])


def leading_to(network: Network, layer: Layer) -> list[nn.Module]:
    """What follows preprocessing, up to the layer's source or the block that holds it."""
    layers = network.layers()
    last = next(at for at, name in enumerate(layers) if f"{layer.source}.".startswith(f"{name}."))
    return list(layers.values())[: last + 1]


@torch.no_grad()
def feature_maps(network: Network, layer: Layer, images: Tensor) -> Tensor:
    """[N, maps, y, x]. Nothing above the layer runs, so the images may be of any size."""
    found: list[Tensor] = []
    source = network.get_submodule(layer.source)
    with source.register_forward_hook(lambda _, __, output: found.append(output.clone())):  # ReLUs overwrite
        nn.Sequential(network.preprocess, *leading_to(network, layer))(images)
    return found[0]


def first_filters(network: Network) -> tuple[str, Tensor]:
    """The first convolution's name, and its weights: [filters, colours, y, x]."""
    name, layer = next(item for item in network.layers().items() if isinstance(item[1], nn.Conv2d))
    return name, layer.get_parameter("weight").detach()


def _trunk(network: Network) -> Iterable[Named]:
    head = nn.Flatten | nn.AdaptiveAvgPool2d
    return takewhile(lambda item: not isinstance(item[1], head), network.layers().items())


def _walk(layers: Iterable[Named], source: Map) -> Iterator[tuple[str, nn.Module, Map]]:
    """In the order in which they finish: a block's own layers, then the block."""
    for name, layer in layers:
        match layer:
            case Residual():
                yield from _walk(((f"{name}.{key}", part) for key, part in layer.branch.items()), source)
            case Inception():
                for key, branch in layer.items():
                    yield from _walk(flatten(branch, f"{name}.{key}"), source)
        source = after(source, layer)
        yield name, layer, source
