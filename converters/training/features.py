"""What the output layer reads, for each image's centre."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cnnreg.converters.networks import Network
from cnnreg.converters.training.examples import Examples, Positions, chunked
from cnnreg.converters.training.feeds import centre_views
from cnnreg.converters.training.progress import progress_bar
from cnnreg.converters.training.world import World
from cnnreg.errors import CnnregError
from cnnreg.registry import Registry, Version
from cnnreg.service.classifier import Classifier

_CHUNK = 16


@dataclass(frozen=True)
class FeatureSet:
    values: Tensor  # [N, F], but maps in NIN, which pools last
    classes: Tensor

    def take(self, positions: Positions) -> FeatureSet:
        return FeatureSet(self.values[positions], self.classes[positions])


def pooled(values: Tensor) -> Tensor:
    """Average any maps, which gives the features as the graphs' output `features` has them."""
    return values.mean((2, 3)) if values.ndim == 4 else values


def network_features(
    network: Network, examples: Examples, world: World, reduce: Callable[[Tensor], Tensor] = lambda x: x
) -> FeatureSet:
    """Compute them with a torch network. `reduce` is applied to each batch, on the device."""
    trunk, _ = network.eval().split()
    network.to(world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    views, batches = centre_views(examples, world.device), []
    with torch.no_grad(), progress_bar("Features", len(examples), hidden=not world.leads) as bar:
        for images in views.inputs(chunked(np.arange(len(examples)), _CHUNK), 0):
            batches.append(reduce(trunk(images)).to("cpu", non_blocking=True))
            bar.update(len(images))
    world.wait()
    network.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    return FeatureSet(torch.cat(batches), views.classes)


def version_features(
    registry: Registry, version: Version, parts: tuple[Examples, ...], world: World
) -> Iterator[FeatureSet]:
    """Compute them with a version's graph, through the one inference path, for each part of the data."""
    device, total = str(world.device), sum(map(len, parts))
    with (
        Classifier([version], registry=registry, tta="center", features=True, device=device) as classifier,
        progress_bar("Features", total, hidden=not world.leads) as bar,
    ):
        for part in parts:
            outcomes = classifier.scores((each.content() for each in part.samples), 1, probabilities=False)
            rows = []
            for sample, outcome in zip(part.samples, outcomes, strict=True):
                if isinstance(outcome, CnnregError):
                    raise CnnregError(f"{version} failed on {sample.source}: {outcome}")
                rows.append(outcome.features)
                bar.update()
            yield FeatureSet(torch.from_numpy(np.array(rows)), torch.as_tensor(part.classes))
