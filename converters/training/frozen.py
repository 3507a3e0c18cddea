"""Training only an output layer, on features computed once."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cnnreg.converters.training.features import FeatureSet
from cnnreg.converters.training.feeds import Feed
from cnnreg.converters.training.loop import Trainer
from cnnreg.converters.training.recipes import Recipe
from cnnreg.converters.training.world import World, upload

_LENGTH = 8  # of a typical feature vector during training, so that one recipe suits every network


def fit_output(
    top: nn.Sequential, training: FeatureSet, validation: FeatureSet, recipe: Recipe, seed: int, world: World
) -> Trainer:
    """Train `top`, whose first layer alone has weights."""
    places = [axis for axis in range(training.values.ndim) if axis != 1]
    variance, mean = torch.var_mean(training.values, places, correction=0, keepdim=True)
    scale = _LENGTH / variance.sum().sqrt().clamp(min=1e-12)
    feeds = (_feed(part, lambda values: (values - mean) * scale, world) for part in (training, validation))
    trainer = Trainer(top, recipe, seed, world)
    trainer.fit(next(feeds), next(feeds), remark=lambda _: None)  # its epochs take milliseconds

    weight, bias = top[0].parameters()
    with torch.no_grad():  # fold the standardisation into the layer
        weight.mul_(scale)
        bias.sub_(weight.flatten(1) @ mean.flatten())
    return trainer


def _feed(features: FeatureSet, standardise: Callable[[Tensor], Tensor], world: World) -> Feed:
    return Feed(
        features.classes,
        lambda chunks, _: (upload(standardise(features.values[chunk]), world.device) for chunk in chunks),
    )
