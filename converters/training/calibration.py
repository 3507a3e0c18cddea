"""Temperature scaling (Guo et al. 2017): one factor on the logits, so that probabilities come true."""

import math

import torch
from torch import Tensor, nn

from cnnreg.converters.training.weights import weighted_layers

_COLDEST, _HOTTEST = 0.05, 20.0  # a model that is no better than chance would have an infinite temperature
_BISECTIONS = 24


def fit_temperature(logits: Tensor, classes: Tensor) -> float:
    """The divisor of the logits that gives these images' classes the highest likelihood.

    As in Platt's scaling, one more image is taken to be wrong, so that a few right answers never make a
    model certain.
    """
    doubt = 1 / (len(classes) + 2)
    own = logits.gather(1, classes[:, None])[:, 0]
    others = (logits.sum(1) - own) / (logits.shape[1] - 1)
    target = own.lerp(others, doubt).mean()
    low, high = _COLDEST, _HOTTEST
    for _ in range(_BISECTIONS):  # at the optimum, the expected logit equals the target's
        middle = math.sqrt(low * high)
        too_sure = ((logits / middle).softmax(1) * logits).sum(1).mean() > target
        low, high = (middle, high) if too_sure else (low, middle)
    return math.sqrt(low * high)


@torch.no_grad()
def apply_temperature(top: nn.Module, temperature: float) -> None:
    """Fold it into the output layer. That also holds for NIN, whose ReLU and pooling pass a factor on."""
    for parameter in weighted_layers(top)[-1].parameters():
        parameter.div_(temperature)
