"""The ResNet paper's layer responses: how far each 3×3 convolution's output spreads."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from cnnreg.converters.networks import Network


def responding_layers(network: Network) -> list[nn.Module]:
    """Each 3×3 convolution, or the batch normalisation after it: the last step before ReLU or addition."""
    return [
        following if isinstance(following, nn.BatchNorm2d) else layer
        for layer, following in pairwise(network.modules())
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3)
    ]


@torch.no_grad()
def deviations(network: Network, batches: Iterable[Tensor]) -> list[float]:
    """For each responding layer, one standard deviation over all images, maps and positions."""
    layers = responding_layers(network)
    sums = torch.zeros(len(layers), 3, dtype=torch.float64)  # of 1, x and x²

    def tally(row: Tensor, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        variance, mean = (moment.item() for moment in torch.var_mean(output, correction=0))
        row += output.numel() * row.new_tensor([1, mean, variance + mean**2])

    with ExitStack() as hooks:
        for layer, row in zip(layers, sums, strict=True):
            hooks.enter_context(layer.register_forward_hook(partial(tally, row)))
        for images in batches:
            network(images)
    count, total, squares = sums.T
    variances: Tensor = squares / count - (total / count) ** 2
    return variances.clamp(min=0).sqrt().tolist()
