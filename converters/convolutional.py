"""The one conversion that lets any network slide over an image of any size."""

from dataclasses import dataclass, replace
from itertools import dropwhile

import torch
from torch import Tensor, nn

from cnnreg.converters.geometry import Map, after, input_map, pooling_window
from cnnreg.converters.networks import Network
from cnnreg.converters.networks.preprocessing import Normalize
from cnnreg.registry.manifest import Grid

Layers = dict[str, nn.Module]


@dataclass(frozen=True)
class Convolutional:
    """A network whose head is convolutions. It shares the weights of the network that it came from."""

    preprocess: Normalize
    layers: Layers
    output_name: str  # the layer whose input is the penultimate features
    pool_name: str | None  # the layer that was a global average
    score_grid: Grid
    class_grid: Grid | None

    @property
    def after_pool(self) -> Layers:
        """The layers that turn what the average pool reads into class maps."""
        return dict(list(dropwhile(lambda layer: layer[0] != self.pool_name, self.layers.items()))[1:])

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """The outputs of the convolutional graph, by name."""
        outputs, x = {}, self.preprocess(images)
        for name, layer in self.layers.items():
            if name == self.output_name:
                outputs["features"] = x.mean((2, 3))
            if name == self.pool_name:
                outputs["class_maps"] = nn.Sequential(*self.after_pool.values())(x)
            x = layer(x)
        return {"score_map": x, "logits": x.mean((2, 3)), **outputs}


def convolutional(network: Network, crop: int) -> Convolutional:
    """Each fully connected layer becomes a convolution, and a global average a sliding one.

    Both get a kernel as large as the map that they read in an image of `crop` pixels.
    """
    layers: Layers = {}
    pool_name, class_grid = None, None
    source = input_map(network, crop)
    for name, layer in network.layers().items():
        match layer:
            case nn.Flatten():
                continue
            case nn.AdaptiveAvgPool2d():
                pool_name, class_grid = name, source.grid
                layers[name] = nn.AvgPool2d(source.side, stride=1)
            case nn.Linear():
                if name == network.output_name and source.side > 1:
                    # With no hidden layer, a cell's features are its whole window, flattened.
                    identity = torch.eye(layer.in_features, dtype=layer.weight.dtype)
                    layers["windows"] = _sliding(identity, identity.new_zeros(len(identity)), source)
                    source = after(source, layers["windows"])
                layers[name] = _sliding(layer.weight, layer.bias, source)
            case _:
                layers[name] = layer
        source = after(source, layers[name])
    return Convolutional(network.preprocess, layers, network.output_name, pool_name, source.grid, class_grid)


def with_offset_pooling(form: Convolutional) -> Convolutional:
    """OverFeat's finer score map: the last pooling at every offset, with the results interleaved.

    That equals pooling at stride 1 and dilating the next convolution by the stride that was dropped.
    """
    names = list(form.layers)
    pool_name, pool = [(name, pool) for name, pool in form.layers.items() if isinstance(pool, nn.MaxPool2d)][
        -1
    ]
    kernel, stride, _ = pooling_window(pool)
    head_name = names[names.index(pool_name) + 1]
    head = form.layers[head_name]
    changed: Layers = {
        pool_name: nn.MaxPool2d(kernel, stride=1),
        head_name: _convolution(head.get_parameter("weight"), head.get_parameter("bias"), dilation=stride),
    }
    grid = Grid(stride=form.score_grid.stride // stride, centre=form.score_grid.centre)
    return replace(form, layers=form.layers | changed, score_grid=grid)


def _sliding(matrix: Tensor, bias: Tensor, source: Map) -> nn.Conv2d:
    return _convolution(matrix.view(-1, source.channels, source.side, source.side), bias)


def _convolution(weight: Tensor, bias: Tensor, dilation: int = 1) -> nn.Conv2d:
    outputs, inputs, kernel, _ = weight.shape
    layer = nn.Conv2d(inputs, outputs, kernel, dilation=dilation, device="meta")
    layer.load_state_dict({"weight": weight.detach(), "bias": bias.detach()}, assign=True)
    return layer
