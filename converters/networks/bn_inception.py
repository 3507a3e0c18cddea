"""Ioffe and Szegedy 2015: Inception with batch normalisation, and two 3×3 kernels for each 5×5."""

from torch import nn

from cnnreg.converters.networks.googlenet import stem
from cnnreg.converters.networks.layers import Inception, conv_bn
from cnnreg.converters.networks.network import Network

# A module with no 1×1 branch halves the map, and passes its pooled input through.
_MODULES = {  # inputs; 1×1; reduction and 3×3; reduction and double 3×3; pool projection
    "3a": (192, 64, 64, 64, 64, 96, 32),
    "3b": (256, 64, 64, 96, 64, 96, 64),
    "3c": (320, 0, 128, 160, 64, 96, 0),
    "4a": (576, 224, 64, 96, 96, 128, 128),
    "4b": (576, 192, 96, 128, 96, 128, 128),
    "4c": (576, 160, 128, 160, 128, 160, 128),
    "4d": (608, 96, 128, 192, 160, 192, 128),
    "4e": (608, 0, 128, 192, 192, 256, 0),
    "5a": (1056, 352, 192, 320, 160, 224, 128),
    "5b": (1024, 352, 192, 320, 192, 224, 128),
}


def build(_name: str, classes: int) -> Network:
    return Network(
        {
            **stem(conv_bn, lrn=False),
            **{f"inception{name}": _inception(name) for name in _MODULES},
            "avgpool": nn.AdaptiveAvgPool2d(1),
            "flatten": nn.Flatten(),
            "fc": nn.Linear(1024, classes),
        }
    )


def _inception(name: str) -> Inception:
    inputs, one, reduce, three, reduce_double, double, projection = _MODULES[name]
    stride = 1 if one else 2
    convolutions = {
        "branch2": nn.Sequential(conv_bn(inputs, reduce, 1), conv_bn(reduce, three, 3, stride)),
        "branch3": nn.Sequential(
            conv_bn(inputs, reduce_double, 1),
            conv_bn(reduce_double, double, 3),
            conv_bn(double, double, 3, stride),
        ),
    }
    if stride == 2:
        # Ceil-mode pooling on even maps, but unlike that it matches the convolutions on odd ones too.
        # The input is never negative, so the zeros change no maximum.
        halve = nn.Sequential(nn.ZeroPad2d((0, 2, 0, 2)), nn.MaxPool2d(3, 2))
        return Inception({**convolutions, "branch4": halve})
    pool = nn.MaxPool2d(3, 1, 1) if name == "5b" else nn.AvgPool2d(3, 1, 1)
    projected = nn.Sequential(pool, conv_bn(inputs, projection, 1))
    return Inception({"branch1": conv_bn(inputs, one, 1), **convolutions, "branch4": projected})
