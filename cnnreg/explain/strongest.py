"""The strongest activations of feature maps, in one image or in many, and the patches that cause them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cnnreg.converters.networks import Network
from cnnreg.explain.deconvnet import FeatureCell
from cnnreg.explain.layers import Layer, feature_maps
from cnnreg.explain.windows import Window


class Hit(NamedTuple):
    image: int  # its position among all that were searched
    unit: FeatureCell
    activation: float


Hits = dict[int, list[Hit]]  # by map, strongest first


def strongest(
    network: Network, layer: Layer, batches: Iterable[Tensor], each: int, maps: Sequence[int] | int
) -> Hits:
    """The `each` best hits, one an image at most, of the given maps or of that many with the best hits."""
    best = torch.empty(0, layer.map.channels)
    places = torch.empty(0, layer.map.channels, 3, dtype=torch.long)  # image, y, x
    searched, rim = 0, _rim(layer)
    for images in batches:
        activations = feature_maps(network, layer, images)[..., rim : -rim or None, rim : -rim or None]
        peaks, cells = activations.flatten(2).max(2)
        positions = searched + torch.arange(len(images))[:, None].expand_as(cells)
        width = activations.shape[3]
        best, order = torch.cat([best, peaks]).sort(dim=0, descending=True, stable=True)
        places = torch.cat([places, torch.stack([positions, cells // width, cells % width], dim=2)])
        best, places = best[:each], places.take_along_dim(order[:each, :, None], dim=0)
        searched += len(images)
    if isinstance(maps, int):
        maps = best[0].argsort(descending=True, stable=True)[:maps].tolist()
    return {
        map: [
            Hit(image, FeatureCell(map, rim + y, rim + x), activation)
            for activation, (image, y, x) in zip(best[:, map].tolist(), places[:, map].tolist(), strict=True)
        ]
        for map in maps
    }


def patch(layer: Layer, unit: FeatureCell, height: int, width: int) -> Window:
    """The unit's receptive field. Where that overhangs the image, the square moves inside."""
    side = min(layer.map.field, height, width)

    def span(cell: int, length: int) -> slice:
        start = round(layer.map.centre + cell * layer.map.stride - (side - 1) / 2)
        start = min(max(start, 0), length - side)
        return slice(start, start + side)

    return span(unit.y, height), span(unit.x, width)


def _rim(layer: Layer) -> int:
    """How many outer cells see so much padding that the image's edge excites them more than its content."""
    cells = math.ceil((layer.map.field / 4 - layer.map.centre) / layer.map.stride)
    return max(0, min(cells, layer.map.side // 4))
