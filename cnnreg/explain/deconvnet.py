"""Zeiler and Fergus's deconvnet: one activation, projected back to the pixels that caused it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from cnnreg.converters.networks import Network
from cnnreg.converters.networks.layers import Inception, Residual
from cnnreg.explain.layers import Layer, leading_to


class FeatureCell(NamedTuple):
    """One cell of one feature map."""

    map: int
    y: int
    x: int


def is_sequential(network: Network) -> bool:
    return not any(isinstance(layer, Residual | Inception) for layer in network.layers().values())


class Deconvnet:
    """One pass of a [3, y, x] image up to a layer, which keeps the pooling switches for the way down.

    A layer's gradient is the step that the paper asks for: a convolution's is its transpose, and a pool's
    puts each value where the maximum was. Two layers differ. ReLU rectifies what comes down, whatever went
    up, and LRN is passed over.
    """

    @torch.enable_grad()
    def __init__(self, network: Network, layer: Layer, image: Tensor) -> None:
        self._steps: list[tuple[nn.Module, Tensor, Tensor]] = []
        x = network.preprocess(image[None])
        for module in leading_to(network, layer):
            below = x.detach().requires_grad_()
            x = below.relu() if isinstance(module, nn.ReLU) else module(below)  # not in place
            self._steps.append((module, below, x))
        self.maps: Tensor = x.detach()[0]

    def project(self, unit: FeatureCell) -> Tensor:
        """[colours, y, x], in the units of the normalised image."""
        signal = torch.zeros_like(self.maps[None])
        signal[0, *unit] = self.maps[unit]
        for module, below, above in reversed(self._steps):
            if isinstance(module, nn.ReLU):
                signal = signal.relu()
            elif not isinstance(module, nn.LocalResponseNorm):
                (signal,) = torch.autograd.grad(above, below, signal, retain_graph=True)
        return signal[0]
