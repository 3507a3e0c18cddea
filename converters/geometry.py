"""The size of each layer's map, and where its cells look in the image."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

from torch import nn

from cnnreg.converters.networks import Network
from cnnreg.converters.networks.layers import Inception, Maxout, Residual
from cnnreg.registry.manifest import Grid


@dataclass(frozen=True)
class Map:
    """A square map. Cell i sees `field` pixels a side, centred on pixel `centre + i * stride`."""

    channels: int
    side: int
    stride: int = 1
    field: int = 1
    centre: float = 0

    @property
    def grid(self) -> Grid:
        return Grid(stride=self.stride, centre=self.centre)

    def slide(self, kernel: int, stride: int = 1, pad: int = 0, ceil: bool = False) -> Map:
        room = self.side + 2 * pad - kernel + (stride - 1 if ceil else 0)
        return Map(
            self.channels,
            side=room // stride + 1,
            stride=self.stride * stride,
            field=self.field + (kernel - 1) * self.stride,
            centre=self.centre + ((kernel - 1) / 2 - pad) * self.stride,
        )


def input_map(network: Network, side: int) -> Map:
    return Map(len(network.preprocess.mean), side)


def output_maps(network: Network, side: int) -> dict[str, Map]:
    """What each of `network.layers()` gives for a square image."""
    maps, current = {}, input_map(network, side)
    for name, layer in network.layers().items():
        maps[name] = current = after(current, layer)
    return maps


def after(source: Map, layer: nn.Module) -> Map:
    match layer:
        case nn.Conv2d():
            kernel = (layer.kernel_size[0] - 1) * layer.dilation[0] + 1
            moved = source.slide(kernel, layer.stride[0], int(layer.padding[0]))
            return replace(moved, channels=layer.out_channels)
        case nn.MaxPool2d() | nn.AvgPool2d():
            return source.slide(*pooling_window(layer), layer.ceil_mode)
        case nn.AdaptiveAvgPool2d():
            return source.slide(source.side)
        case nn.Flatten():
            return replace(source.slide(source.side), channels=source.channels * source.side**2)
        case nn.Linear():
            return replace(source, channels=layer.out_features)
        case nn.ZeroPad2d(padding=(0, right, 0, _)):
            return replace(source, side=source.side + right)
        case Maxout():
            return replace(source, channels=source.channels // layer.pieces)
        case Inception():
            branches = [after(source, branch) for branch in layer.values()]
            widest = max(branches, key=lambda branch: branch.field)
            return replace(widest, channels=sum(branch.channels for branch in branches))
        case Residual():
            return _through(source, layer.branch.values())
        case nn.Sequential():
            return _through(source, layer)
        case nn.ReLU() | nn.BatchNorm2d() | nn.LocalResponseNorm() | nn.Dropout() | nn.Identity():
            return source
    raise TypeError(f"there is no geometry here for {layer}")


def pooling_window(pool: nn.MaxPool2d | nn.AvgPool2d) -> tuple[int, int, int]:
    """Kernel, stride and padding."""
    match pool.kernel_size, pool.stride, pool.padding:
        case int(kernel), int(stride), int(pad):
            return kernel, stride, pad
    raise TypeError(f"{pool} must give one number each for its kernel, stride and padding")


def _through(source: Map, layers: Iterable[nn.Module]) -> Map:
    return reduce(after, layers, source)
