"""Classifying in this process."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from cnnreg.errors import CnnregError, ConflictError, UsageError
from cnnreg.inputs import Images, load
from cnnreg.records import Prediction, Record
from cnnreg.registry import Registry, Version
from cnnreg.registry.references import members
from cnnreg.service.inference import protocols
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.programs import Model, Scores, classification
from cnnreg.service.inference.streaming import stream

MAX_MEMBERS = 8

Outcome = Scores | CnnregError


class Classifier:
    """A model, or an ensemble, on one device.

    >>> with Classifier("resnet50") as classifier:
    ...     for record in classifier.classify(["cat.jpg"]):
    ...         print(record.top[0].label)

    `model` is a reference, or versions whose `files` need no registry. Classifiers can share an `engine`.
    Set `all_probabilities` where more than the top class matters: `adaptive` is then no default.
    """

    def __init__(
        self,
        model: str | Sequence[Version],
        *,
        registry: Registry | str | Path | None = None,
        files: Files | None = None,
        tta: str | None = None,
        scales: Sequence[int] = (),
        all_probabilities: bool = False,
        features: bool = False,
        device: str = "auto",
        engine: Engine | None = None,
    ) -> None:
        if isinstance(model, str) or files is None:
            registry = registry if isinstance(registry, Registry) else Registry(registry)
            model = (
                [registry.resolve(member) for member in members(model)] if isinstance(model, str) else model
            )
            files = registry.file
        check_ensemble(model)
        if features and len(model) > 1:
            raise UsageError("an ensemble has no features of its own; name one model")
        manifests = [version.manifest for version in model]
        self.versions, self.labels = tuple(model), manifests[0].labels
        self.name = "+".join(map(str, model))
        self.tta = tta or protocols.default_name(manifests, all_probabilities=all_probabilities or features)
        self.engine = engine or Engine(open_backend(device))
        self._owns_engine = engine is None
        try:
            self._models = [Model(self.engine, v, files, self.tta, scales, features=features) for v in model]
        except BaseException:
            self.close()
            raise

    def classify(self, images: Images, top: int = 5) -> Iterator[Record]:
        """A record for each image, in order."""
        sources: deque[str] = deque()

        def contents() -> Iterator[bytes | CnnregError]:
            for source, content in load(images):
                sources.append(source)
                yield content

        return (self.record(sources.popleft(), outcome, top) for outcome in self.scores(contents()))

    def scores(self, images: Iterable[bytes | CnnregError]) -> Iterator[Outcome]:
        """Each encoded image's scores or error, in order. Errors among the images keep their place."""
        return stream(self.engine, images, lambda image: classification(image, self._models))

    def record(self, source: str, outcome: Outcome, top: int = 5) -> Record:
        return make_record(source, self._models, outcome, top)

    def close(self) -> None:
        if self._owns_engine:
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def check_member_count(count: int) -> None:
    if count > MAX_MEMBERS:
        raise UsageError(f"an ensemble of {count} models is too large; the limit is {MAX_MEMBERS}")


def check_ensemble(versions: Sequence[Version]) -> None:
    check_member_count(len(versions))
    first, *others = versions
    for other in others:
        if other.manifest.labels != first.manifest.labels:
            raise ConflictError(f"{first} and {other} have different labels, so they can't form an ensemble")


def name_of(models: Sequence[Model]) -> str:
    return "+".join(model.name for model in models)


def make_record(source: str, models: Sequence[Model], outcome: Outcome, top: int) -> Record:
    if top < 1:
        raise UsageError(f"top must be at least 1, not {top}")
    record = Record(source, name_of(models), models[0].protocol.name)
    if not all(model.version.manifest.trained for model in models):
        record.untrained = True
    if isinstance(outcome, CnnregError):
        record.error = str(outcome)
    else:
        record.views = outcome.views
        record.top = best_classes(outcome, models[0].version.manifest.labels, top)
    return record


def best_classes(scores: Scores, labels: Sequence[str], top: int) -> list[Prediction]:
    """Best first; of equals, the lower index."""
    probabilities = scores.probabilities
    top = min(top, len(labels))
    (candidates,) = (probabilities >= np.partition(probabilities, -top)[-top]).nonzero()
    ranked = sorted(zip((-probabilities[candidates]).tolist(), candidates.tolist(), strict=True))
    return [Prediction(index, labels[index], -negated) for negated, index in ranked[:top]]
