"""Classifying in this process."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from cnnreg.errors import CnnregError
from cnnreg.inputs import Images
from cnnreg.records import Record
from cnnreg.registry import Registry, Version
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.ensemble import Ensemble
from cnnreg.service.requests.local import Content, Loaded
from cnnreg.service.requests.operations import DEFAULT_TOP, Classify, Scores


class Classifier:
    """A model, or an ensemble, on one device.

    >>> with Classifier("resnet50") as classifier:
    ...     for record in classifier.classify(["cat.jpg"]):
    ...         print(record.top[0].label)

    `model` is a reference, or versions. Classifiers can share an `engine`.
    Set `all_probabilities` where more than the top class matters: `adaptive` is then no default.
    Turn `for_load` off for a few images: a CPU then starts sooner, but is slower under load.
    """

    def __init__(
        self,
        model: str | Sequence[Version],
        *,
        registry: Registry | str | Path | None = None,
        tta: str | None = None,
        scales: Sequence[int] = (),
        all_probabilities: bool = False,
        features: bool = False,
        device: str = "auto",
        for_load: bool = True,
        engine: Engine | None = None,
    ) -> None:
        registry = registry if isinstance(registry, Registry) else Registry(registry)
        ensemble = Ensemble.resolve(model, registry.route) if isinstance(model, str) else Ensemble.of(model)
        operation = Classify(tta, tuple(scales), probabilities=all_probabilities, features=features)
        self._features, self._owns_engine = features, engine is None
        self.engine = engine or Engine(open_backend(device, for_load=for_load))
        try:
            self._loaded = Loaded(self.engine, operation, ensemble.versions, registry.file)
        except BaseException:
            self.close()
            raise
        self.versions, self.name, self.tta, self.labels, *_ = self._loaded.info

    def classify(self, images: Images, top: int = DEFAULT_TOP) -> Iterator[Record]:
        """A record for each image, in order."""
        outcomes = self._loaded.named_outcomes(Classify(top=top), images)
        return (Classify.record(source, self._loaded.info, outcome) for source, outcome in outcomes)

    def scores(self, images: Iterable[Content], top: int = DEFAULT_TOP) -> Iterator[Scores | CnnregError]:
        """Each encoded image's scores or error, in order. Errors among the images keep their place."""
        return self._loaded.outcomes(Classify(top=top, probabilities=True, features=self._features), images)

    def close(self) -> None:
        if self._owns_engine:
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
