"""Training only a new softmax, on features computed once."""

import numpy as np
import torch
from torch import Tensor, nn

from cnnreg.converters.networks import Network
from cnnreg.converters.training.examples import Examples, chunked
from cnnreg.converters.training.feeds import Feed, centre_views
from cnnreg.converters.training.loop import Trainer
from cnnreg.converters.training.progress import progress_bar
from cnnreg.converters.training.recipes import Recipe
from cnnreg.converters.training.world import World

_CHUNK = 16
_LENGTH = 8  # of a typical feature vector during training, so that one recipe suits every network


def fit_output(
    network: Network, examples: tuple[Examples, Examples], recipe: Recipe, seed: int, world: World
) -> Trainer:
    trunk, top = network.eval().split()
    trunk.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    training, validation = (_features(trunk, part, world) for part in examples)
    trunk.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]

    places = [axis for axis in range(training.ndim) if axis != 1]
    variance, mean = torch.var_mean(training, places, correction=0, keepdim=True)
    scale = _LENGTH / variance.sum().sqrt().clamp(min=1e-12)
    feeds = [
        _feed(features.sub_(mean).mul_(scale), part, world)
        for features, part in zip((training, validation), examples, strict=True)
    ]
    trainer = Trainer(top, recipe, seed, world)
    trainer.fit(feeds[0], feeds[1], remark=lambda _: None)  # its epochs take milliseconds

    weight, bias = top[0].parameters()
    with torch.no_grad():  # fold the standardisation into the layer
        weight.mul_(scale)
        bias.sub_(weight.flatten(1) @ mean.flatten())
    return trainer


@torch.no_grad()
def _features(trunk: nn.Module, examples: Examples, world: World) -> Tensor:
    batches = centre_views(examples, world.device).inputs(chunked(np.arange(len(examples)), _CHUNK), 0)
    features = []
    with progress_bar("Features", len(examples), hidden=not world.leads) as bar:
        for images in batches:
            features.append(trunk(images).cpu())
            bar.update(len(images))
    return torch.cat(features)


def _feed(features: Tensor, examples: Examples, world: World) -> Feed:
    classes = torch.as_tensor(examples.classes, device=world.device)
    return Feed(classes, lambda chunks, _: (features[chunk].to(world.device) for chunk in chunks))
