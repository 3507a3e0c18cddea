"""A network's layers as rows of a table."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import nn

from cnnreg.converters.catalogue import Entry
from cnnreg.converters.geometry import Map, input_map, output_maps, pooling_window
from cnnreg.converters.networks import build
from cnnreg.converters.networks.layers import Inception, Maxout, PaddedShortcut, Residual


@dataclass(frozen=True)
class LayerSummary:
    name: str
    layer: str
    output: tuple[int, ...]
    parameters: int
    receptive_field: int  # in pixels, counting any that are padding
    stride: int


def summarize(entry: Entry, options: Mapping[str, str]) -> list[LayerSummary]:
    with torch.device("meta"):
        network = build(entry.name, options=options)
    crop = entry.preprocessing.crop
    maps, flat = output_maps(network, crop), False
    rows = [_row("input", "", input_map(network, crop), 0, flat)]
    for name, layer in network.layers().items():
        flat = flat or isinstance(layer, nn.Flatten)
        parameters = sum(parameter.numel() for parameter in layer.parameters())
        rows.append(_row(name, describe(layer), maps[name], parameters, flat))
    return rows


def _row(name: str, layer: str, output: Map, parameters: int, flat: bool) -> LayerSummary:
    shape = (output.channels,) if flat else (output.channels, output.side, output.side)
    return LayerSummary(name, layer, shape, parameters, output.field, output.stride)


_WORDS = {
    nn.AdaptiveAvgPool2d: "global average",
    nn.BatchNorm2d: "batch norm",
    nn.Flatten: "flatten",
    nn.Linear: "fully connected",
    nn.LocalResponseNorm: "LRN",
    nn.Identity: "identity",
    PaddedShortcut: "zero-padded",
    nn.Sequential: "projection",
    Inception: "Inception",
}


def describe(layer: nn.Module) -> str:
    match layer:
        case nn.Conv2d():
            groups = f", {layer.groups} groups" * (layer.groups > 1)
            return f"conv {_window(layer.kernel_size[0], layer.stride[0], int(layer.padding[0]))}{groups}"
        case nn.MaxPool2d() | nn.AvgPool2d():
            kind = "max" if isinstance(layer, nn.MaxPool2d) else "average"
            return f"{kind} pool {_window(*pooling_window(layer))}" + ", ceil" * layer.ceil_mode
        case nn.Dropout():
            return f"dropout {layer.p}"
        case Maxout():
            return f"maxout of {layer.pieces}"
        case Residual():
            convolutions = [step for step in layer.branch.values() if isinstance(step, nn.Conv2d)]
            branch = " ".join(_window(step.kernel_size[0], step.stride[0]) for step in convolutions)
            return f"{branch} + {describe(layer.downsample)}"
    return _WORDS.get(type(layer), type(layer).__name__)


def _window(kernel: int, stride: int, pad: int = 0) -> str:
    return f"{kernel}×{kernel}" + f"/{stride}" * (stride > 1) + f", pad {pad}" * (pad > 0)
