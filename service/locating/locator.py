"""Locating objects in this process, through the engine."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from cnnreg.errors import CnnregError
from cnnreg.inputs import Images
from cnnreg.records import BoxRecord
from cnnreg.registry import Registry, Version
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.locating.model import Located, Selection
from cnnreg.service.requests.local import Content, Loaded
from cnnreg.service.requests.operations import Locate


class Locator:
    """Finds boxes with one model on one device.

    >>> with Locator("resnet50") as locator:
    ...     for record in locator.locate(["cat.jpg"]):
    ...         print(record.boxes[0].label, record.boxes[0].box)
    """

    def __init__(
        self,
        model: str | Version,
        *,
        registry: Registry | str | Path | None = None,
        scales: Sequence[int] = (),
        device: str = "auto",
        for_load: bool = True,
    ) -> None:
        registry = registry if isinstance(registry, Registry) else Registry(registry)
        version = registry.resolve(Locate.members(model)[0]) if isinstance(model, str) else model
        self.engine = Engine(open_backend(device, for_load=for_load))
        try:
            self._loaded = Loaded(self.engine, Locate(tuple(scales)), [version], registry.file)
            (self.model,) = self._loaded.models
        except BaseException:
            self.close()
            raise

    def locate(
        self, images: Images, *, top: int | None = None, threshold: float | None = None
    ) -> Iterator[BoxRecord]:
        """A record for each image, in order.

        By default a detector gives up to 100 boxes from a confidence of 0.3, and other versions five guesses.
        """
        outcomes = self._loaded.named_outcomes(Locate(selection=Selection(top, threshold).checked()), images)
        return (Locate.record(source, self._loaded.info, outcome) for source, outcome in outcomes)

    def outcomes(self, images: Iterable[Content], selection: Selection) -> Iterator[Located | CnnregError]:
        return self._loaded.outcomes(Locate(selection=selection), images)

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
