"""A version, loaded to find boxes by the best method that it has."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple, Self

import numpy as np

from cnnreg.errors import UsageError
from cnnreg.records import Box
from cnnreg.registry import Version
from cnnreg.registry.manifest import BOXES, CONVOLUTIONAL
from cnnreg.service.inference.engine import Engine, Files
from cnnreg.service.inference.gathering import Gathering
from cnnreg.service.inference.protocols import check_scales, takes_any_size
from cnnreg.service.inference.views import Ints, Size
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
    def __init__(self, engine: Engine, version: Version, files: Files, scales: Sequence[int] = ()) -> None:
        manifest, head = version.manifest, head_of(version)
        if not takes_any_size(manifest) or manifest.score_grid is None:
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
        self.networks, self.views = [engine.network(version, graph, files)], len(self.scales)
        self._scanner = Scanner(self.name, self.networks[0], grids, self.scales, manifest.preprocessing)

    def reducer(self, sizes: Ints, selection: Selection) -> Gathering:
        return self._scanner.reducer(sizes, partial(self._locate, selection))

    def _locate(self, selection: Selection, size: Size, scan: Scan, views: int) -> Located:
        detects = self.method == DETECTOR
        top = selection.top or (DETECTIONS if detects else GUESSES)
        threshold = DETECTION_THRESHOLD * detects if selection.threshold is None else selection.threshold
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
        activation = self.version.manifest.activation
        if self.method == REGRESSOR:
            return regressed_boxes(scan, max(top, GUESSES), activation)
        return class_map_boxes(scan["score_map"], scan.get("class_maps", scan["score_map"]), top, activation)
