"""Zeiler and Fergus 2013. The paper gives no padding or LRN constants: these give its map sizes."""

from torch import nn

from cnnreg.converters.networks.layers import alexnet_lrn, ceil_pool, conv, fully_connected
from cnnreg.converters.networks.network import Network


def build(_name: str, classes: int) -> Network:
    features = nn.Sequential(
        *(*conv(3, 96, 7, stride=2, pad=1), ceil_pool(), alexnet_lrn()),
        *(*conv(96, 256, 5, stride=2, pad=0), ceil_pool(), alexnet_lrn()),
        *conv(256, 384, 3),
        *conv(384, 384, 3),
        *(*conv(384, 256, 3), ceil_pool()),
    )
    classifier = fully_connected(256 * 6 * 6, 4096, 4096, classes)
    return Network({"features": features, "flatten": nn.Flatten(), "classifier": classifier})
