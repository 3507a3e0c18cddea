"""Network in Network (Lin et al. 2013), as in the authors' Caffe models. The last maps are the classes."""

from torch import nn

from cnnreg.converters.networks.layers import ceil_pool, conv
from cnnreg.converters.networks.network import Network


def build(name: str, classes: int) -> Network:
    if name == "nin-cifar":
        features = nn.Sequential(
            *(*_mlpconv(3, (192, 160, 96), 5), ceil_pool(), nn.Dropout(0.5)),
            *(*_mlpconv(96, (192, 192, 192), 5), nn.AvgPool2d(3, 2, ceil_mode=True), nn.Dropout(0.5)),
            *_mlpconv(192, (192, 192, classes), 3),
        )
    else:
        features = nn.Sequential(
            *(*_mlpconv(3, (96, 96, 96), 11, stride=4, pad=0), ceil_pool()),
            *(*_mlpconv(96, (256, 256, 256), 5), ceil_pool()),
            *(*_mlpconv(256, (384, 384, 384), 3), ceil_pool(), nn.Dropout(0.5)),
            *_mlpconv(384, (1024, 1024, classes), 3),
        )
    return Network({"features": features, "avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()})


def _mlpconv(
    inputs: int, widths: tuple[int, int, int], kernel: int, stride: int = 1, pad: int | None = None
) -> list[nn.Module]:
    first, second, third = widths
    return [*conv(inputs, first, kernel, stride, pad), *conv(first, second, 1), *conv(second, third, 1)]
