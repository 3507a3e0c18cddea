"""What the engine does with one image: classify it by a protocol, or map its scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cnnreg.errors import CnnregError, InputError, UsageError
from cnnreg.images import Header
from cnnreg.registry import Version
from cnnreg.registry.manifest import CONVOLUTIONAL, OFFSET
from cnnreg.service.inference import protocols
from cnnreg.service.inference.backend import Floats, Pixels
from cnnreg.service.inference.engine import Engine, Files, Program, Run, Task
from cnnreg.service.inference.protocols import Ballot
from cnnreg.service.inference.views import Size, View

MAX_MAP_PIXELS = 2048 * 2048


class NotFiniteError(CnnregError):
    """The model failed on this image, and will again."""


class Scores(NamedTuple):
    probabilities: Floats
    views: int
    features: Floats | None = None


class Maps(NamedTuple):
    size: Size  # of the image as the network saw it
    outputs: Sequence[Floats]


class Model:
    """A version, loaded and ready for one protocol."""

    def __init__(
        self,
        engine: Engine,
        version: Version,
        files: Files,
        protocol: str,
        scales: Sequence[int] = (),
        *,
        features: bool = False,
    ) -> None:
        self.version, self.name = version, str(version)
        self.protocol = protocols.choose(protocol, version.manifest, scales)
        sizes = protocols.input_sizes(self.protocol)
        self.networks = {graph: engine.network(version, graph, files) for graph in sizes}
        if features and any("features" not in network.outputs for network in self.networks.values()):
            raise UsageError(f"{version} offers no features with the protocol {protocol}")
        self._lanes = {graph: self.networks[graph].lanes(sizes[graph]) for graph in sizes}
        self._extra_outputs = ("features",) if features else ()

    def runs(self, ballot: Ballot) -> list[Run]:
        lanes = self._lanes[ballot.graph]
        outputs = ("score_map" if ballot.graph == OFFSET else "logits", *self._extra_outputs)
        return [Run(self.name, lanes[view.size], view, outputs) for view in ballot.views]


class Mapper:
    """A version, loaded to run on whole images at their exact size."""

    def __init__(self, engine: Engine, version: Version, files: Files, graph: str = CONVOLUTIONAL) -> None:
        if graph not in version.manifest.files:
            raise UsageError(f"{version} takes only one input size, so it has no score map")
        self.version = version
        self.networks = {graph: engine.network(version, graph, files)}
        self.outputs = self.networks[graph].outputs
        self.lane = self.networks[graph].lane_for_any_size()


def size_of(image: Header | Pixels) -> Size:
    return Size(image.height, image.width) if isinstance(image, Header) else Size(*image.shape[:2])


def classification(image: Header | Pixels, models: Sequence[Model]) -> Task[Scores]:
    """The mean of the models' probabilities, each by its protocol."""
    size = size_of(image)
    return Task(image, _vote(models, [protocols.ballots(model.protocol, size) for model in models]))


def crop_classification(crop: Pixels, models: Sequence[Model]) -> Task[Scores]:
    """The same for pixels that the caller has resized and cropped already. The models use `center`."""
    size = size_of(crop)
    for model in models:
        if size != (model.protocol.crop,) * 2:
            side = model.protocol.crop
            raise InputError(
                f"{model.name} takes crops of {side}×{side} pixels, not {size.width}×{size.height}"
            )
    ballots = [(Ballot(model.protocol.passes[0].graph, (View.whole(size),), 1.0),) for model in models]
    return Task(crop, _vote(models, ballots))


def mapping(
    image: Header | Pixels,
    mapper: Mapper,
    scale: int | None = None,
    outputs: tuple[str, ...] = ("score_map",),
) -> Task[Maps]:
    """The graph's outputs for the whole image, with its short side resized to `scale` if there is one."""
    manifest, size = mapper.version.manifest, size_of(image)
    if scale is not None:
        protocols.check_scales([scale], manifest)
        size = size.with_short_side(scale)
    seen = f"at {size.width}×{size.height} pixels the image is too"
    if min(size) < manifest.preprocessing.crop:
        raise InputError(f"{seen} small for a map; give a scale of at least {manifest.preprocessing.crop}")
    if size.area > MAX_MAP_PIXELS:
        raise InputError(f"{seen} large for a map ({MAX_MAP_PIXELS:,} at most); give a smaller scale")

    def program() -> Program[Maps]:
        (maps,) = yield [Run(str(mapper.version), mapper.lane, View.whole(size), outputs)]
        for values in maps:
            check_finite(values)
        return Maps(size, maps)

    return Task(image, program())


def warm_up(engine: Engine, model: Model) -> None:
    """Run one grey view through each of the model's graphs, which also shows that they work."""
    grey = np.full((model.protocol.crop, model.protocol.crop, 3), 128, np.uint8)
    one_each = {ballot.graph: ballot for ballot in protocols.ballots(model.protocol, size_of(grey))[::-1]}
    task = Task(grey, _vote([model], [list(one_each.values())]))
    engine.submit([task])
    task.future.result()


def softmax(logits: Floats) -> Floats:
    """Over the first axis, which holds the classes."""
    highest = logits.max(axis=0)
    check_finite(highest)
    powers: Floats = np.exp(logits - highest)
    powers /= powers.sum(axis=0)
    return powers


def _vote(models: Sequence[Model], ballots: Sequence[Sequence[Ballot]]) -> Program[Scores]:
    total = max(map(len, ballots))
    probabilities: list[Floats] = []
    features: list[Floats] = []
    weights: list[float] = []
    cast = views = 0
    for checkpoint in (*(early for early in models[0].protocol.checkpoints if early < total), total):
        stage = [(model, b) for model, own in zip(models, ballots, strict=True) for b in own[cast:checkpoint]]
        outputs = iter((yield [run for model, ballot in stage for run in model.runs(ballot)]))
        for _, ballot in stage:
            scores, *extra = _mean_of_tiles([next(outputs) for _ in ballot.views])
            probabilities.append(_class_probabilities(scores))
            features += extra
            weights.append(ballot.weight)
            views += len(ballot.views)
        cast = checkpoint
        mean = _weighted_mean(probabilities, weights)
        if cast < total and _lead(mean) > _safe_lead(cast, total):
            break
    return Scores(mean, views, _weighted_mean(features, weights) if features else None)


def _mean_of_tiles(tiles: Sequence[Sequence[Floats]]) -> Sequence[Floats]:
    return tiles[0] if len(tiles) == 1 else [np.mean(output, axis=0) for output in zip(*tiles, strict=True)]


def _class_probabilities(logits: Floats) -> Floats:
    """Of a vector of logits; or, as in OverFeat, each class's highest probability anywhere on a map."""
    return softmax(logits) if logits.ndim == 1 else softmax(logits).max(axis=(1, 2))


def _weighted_mean(vectors: Sequence[Floats], weights: Sequence[float]) -> Floats:
    if len(vectors) == 1:
        return vectors[0]
    shares = np.array(weights, np.float32) / np.float32(sum(weights))
    return np.einsum("v,vc->c", shares, np.array(vectors))  # type: ignore[no-any-return]


def _lead(probabilities: Floats) -> float:
    if len(probabilities) == 1:
        return 1.0
    second, first = np.partition(probabilities, -2)[-2:]
    return float(first - second)


def _safe_lead(cast: int, total: int) -> float:
    """A lead that the remaining votes seldom overturn. The idea is AdapTTA's (Mocerino et al. 2021)."""
    return 0.6 * (total - cast) / ((total - 1) * math.sqrt(cast))


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise NotFiniteError("the model's scores are not finite; its weights may be damaged or overflow here")
