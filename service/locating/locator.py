"""Locating objects in this process, through the engine."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from cnnreg.errors import CnnregError, UsageError
from cnnreg.images import Header
from cnnreg.inputs import Images, load
from cnnreg.records import Box, BoxRecord
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import BOXES, CONVOLUTIONAL
from cnnreg.registry.references import members
from cnnreg.service.inference.backend import Pixels
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine, Files, Program, Task
from cnnreg.service.inference.programs import size_of
from cnnreg.service.inference.protocols import check_scales
from cnnreg.service.inference.streaming import stream
from cnnreg.service.inference.views import Size
from cnnreg.service.locating.boxes import Found, sides
from cnnreg.service.locating.class_maps import class_map_boxes
from cnnreg.service.locating.head import head_of
from cnnreg.service.locating.merging import detected_boxes, regressed_boxes, without_rivals
from cnnreg.service.locating.scanning import Scan, Scanner

CLASS_MAP, REGRESSOR, DETECTOR = "class-map", "regressor", "detector"
GUESSES = 5  # as in ILSVRC
DETECTIONS = 100
DETECTION_THRESHOLD = 0.3
MAX_TOP = 1000


class Located(NamedTuple):
    boxes: list[Box]
    views: int


Outcome = Located | CnnregError


class Selection(NamedTuple):
    """Which boxes to report. None leaves it to the method."""

    top: int | None = None
    threshold: float | None = None

    def checked(self) -> Self:
        if self.top is not None and not 1 <= self.top <= MAX_TOP:
            raise UsageError(f"top must be from 1 to {MAX_TOP}, not {self.top}")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise UsageError(f"the threshold must be from 0 to 1, not {self.threshold:g}")
        return self


class BoxModel:
    """A version, loaded to find boxes by the best method that it has."""

    def __init__(self, engine: Engine, version: Version, files: Files, scales: Sequence[int] = ()) -> None:
        manifest, head = version.manifest, head_of(version)
        if CONVOLUTIONAL not in manifest.files or manifest.score_grid is None:
            raise UsageError(f"{version} takes only one input size, so it has no maps to find boxes in")
        check_scales(scales, manifest)
        self.version, self.name = version, str(version)
        self.labels = (head and head.labels) or manifest.labels
        self.synsets = manifest.synsets if self.labels == manifest.labels else ()
        crop = manifest.preprocessing.crop
        own = {"score_map": manifest.score_grid, "class_maps": manifest.class_grid}
        grids = {name: manifest.aligned(grid) for name, grid in own.items() if grid}
        if head:
            self.method, graph, usual = DETECTOR if head.labels else REGRESSOR, BOXES, head.scales
            scores = {} if head.labels else {"score_map": grids["score_map"]}
            grids = {"objects": head.grid, "extents": head.grid, **scores}
        else:
            # A score map's cells are whole windows, so it takes a larger image to show a shape.
            self.method, graph, usual = CLASS_MAP, CONVOLUTIONAL, (crop if manifest.class_grid else 2 * crop,)
        self.scales = tuple(sorted(set(scales))) or usual
        self.networks = {graph: engine.network(version, graph, files)}
        self._scanner = Scanner(self.name, self.networks[graph], grids, self.scales)

    def task(self, image: Header | Pixels, selection: Selection) -> Task[Located]:
        return Task(image, self._program(image, selection))

    def record(self, source: str, outcome: Outcome) -> BoxRecord:
        record = BoxRecord(source, self.name, self.method)
        if not self.version.manifest.trained:
            record.untrained = True
        if isinstance(outcome, CnnregError):
            record.error = str(outcome)
        else:
            record.boxes, record.views = outcome
        return record

    def _program(self, image: Header | Pixels, selection: Selection) -> Program[Located]:
        size, detects = size_of(image), self.method == DETECTOR
        top = selection.top or (DETECTIONS if detects else GUESSES)
        threshold = DETECTION_THRESHOLD * detects if selection.threshold is None else selection.threshold
        scan, views = yield from self._scanner.scan(size)
        found = (each for each in self._find(scan, top) if each.confidence >= threshold)
        ranked: Iterable[Found] = sorted(found, key=lambda each: -each.confidence)
        if detects and threshold:
            ranked = without_rivals(ranked)
        return Located(list(islice(self._in_pixels(ranked, size), top)), views)

    def _in_pixels(self, found: Iterable[Found], size: Size) -> Iterator[Box]:
        for label, confidence, shares in found:
            corners = np.round(shares * (size[::-1] * 2), 1)
            if sides(corners).all():
                probability = float(np.float32(min(confidence, 1)))  # as a server would send it
                yield Box(label, self.labels[label], probability, tuple(corners.tolist()))

    def _find(self, scan: Scan, top: int) -> list[Found]:
        if self.method == DETECTOR:
            return detected_boxes(scan)
        if self.method == REGRESSOR:
            return regressed_boxes(scan, max(top, GUESSES))
        return class_map_boxes(scan["score_map"], scan.get("class_maps", scan["score_map"]), top)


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
    ) -> None:
        registry = registry if isinstance(registry, Registry) else Registry(registry)
        version = registry.resolve(one_model(model)) if isinstance(model, str) else model
        self.engine = Engine(open_backend(device))
        try:
            self.model = BoxModel(self.engine, version, registry.file, scales)
        except BaseException:
            self.close()
            raise

    def locate(
        self, images: Images, *, top: int | None = None, threshold: float | None = None
    ) -> Iterator[BoxRecord]:
        """A record for each image, in order.

        By default a detector gives up to 100 boxes from a confidence of 0.3, and other versions five guesses.
        """
        sources: deque[str] = deque()

        def contents() -> Iterator[bytes | CnnregError]:
            for source, content in load(images):
                sources.append(source)
                yield content

        outcomes = self.outcomes(contents(), Selection(top, threshold).checked())
        return (self.model.record(sources.popleft(), outcome) for outcome in outcomes)

    def outcomes(self, images: Iterable[bytes | CnnregError], selection: Selection) -> Iterator[Outcome]:
        return stream(self.engine, images, lambda image: self.model.task(image, selection))

    def close(self) -> None:
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def one_model(reference: str) -> str:
    first, *others = members(reference)
    if others:
        raise UsageError("an ensemble can't locate objects; name one model")
    return first
