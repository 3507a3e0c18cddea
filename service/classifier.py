"""Classifying and embedding in this process."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from cnnreg.errors import CnnregError
from cnnreg.inputs import Images
from cnnreg.records import Embedding, Record
from cnnreg.registry import Registry, Version
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.ensemble import Ensemble
from cnnreg.service.requests.local import Content, Loaded
from cnnreg.service.requests.operations import DEFAULT_TOP, Classify, Embed, Scores


class _InProcess:
    """A reference's versions, loaded on an engine that is closed with them unless it is the caller's."""

    def __init__(
        self,
        model: str | Sequence[Version],
        operation: Classify | Embed,
        registry: Registry | str | Path | None,
        device: str,
        for_load: bool,
        engine: Engine | None,
    ) -> None:
        registry = registry if isinstance(registry, Registry) else Registry(registry)
        ensemble = Ensemble.resolve(model, registry.route) if isinstance(model, str) else Ensemble.of(model)
        loading = operation.for_loading(len(ensemble.versions))
        self._owns_engine = engine is None
        self.engine = engine or Engine(open_backend(device, for_load=for_load))
        try:
            self._loaded = Loaded(self.engine, loading, ensemble.versions, registry.file)
        except BaseException:
            self.close()
            raise
        self.versions, self.name, self.tta, self.labels, *_ = self._loaded.info

    def close(self) -> None:
        if self._owns_engine:
            self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Classifier(_InProcess):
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
        operation = Classify(tta, tuple(scales), probabilities=all_probabilities, features=features)
        super().__init__(model, operation, registry, device, for_load, engine)
        self._features = features

    def classify(self, images: Images, top: int = DEFAULT_TOP) -> Iterator[Record]:
        """A record for each image, in order."""
        outcomes = self._loaded.named_outcomes(Classify(top=top), images)
        return (Classify.record(source, self._loaded.info, outcome) for source, outcome in outcomes)

    def scores(
        self, images: Iterable[Content], top: int = DEFAULT_TOP, *, probabilities: bool = True
    ) -> Iterator[Scores | CnnregError]:
        """Each encoded image's scores or error, in order. Errors among the images keep their place."""
        operation = Classify(top=top, probabilities=probabilities, features=self._features)
        return self._loaded.outcomes(operation, images)


class Embedder(_InProcess):
    """One model's features, on one device. The arguments are as for `Classifier`.

    >>> with Embedder("resnet50") as embedder:
    ...     vectors = np.stack([record.features for record in embedder.embed(["cat.jpg", "dog.jpg"])])
    """

    def __init__(
        self,
        model: str | Version,
        *,
        registry: Registry | str | Path | None = None,
        tta: str | None = None,
        scales: Sequence[int] = (),
        device: str = "auto",
        for_load: bool = True,
        engine: Engine | None = None,
    ) -> None:
        one = model if isinstance(model, str) else [model]
        super().__init__(one, Embed(tta, tuple(scales)), registry, device, for_load, engine)

    def embed(self, images: Images) -> Iterator[Embedding]:
        """A record for each image, in order."""
        outcomes = self._loaded.named_outcomes(Embed(), images)
        return (Embed.record(source, self._loaded.info, outcome) for source, outcome in outcomes)
