"""What the head learns from: each image's features at each scale, and what every cell should say."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnreg.service.locating.boxes import Reals, centres, sides
from cnnreg.service.locating.head import reach, to_extents
from cnnreg.service.locating.scanning import Sheet

BACKGROUND = 0
_HALF_LIMIT = float(np.finfo(np.float16).max)


class Batch(NamedTuple):
    """Cells are laid out [images, rows, columns], with channels last."""

    features: NDArray[np.float16]
    objects: NDArray[np.int32]
    extents: NDArray[np.float32]


class FeatureCache:
    """Features and targets, kept in a scratch file since a photo's take about a megabyte."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[np.dtype[np.void], list[int]] = defaultdict(list)  # by shape

    def add(self, sheet: Sheet, classes: Sequence[int], boxes: Reals) -> None:
        """`boxes` are shares of the image."""
        objects, extents = targets(sheet.points, sheet.stride, classes, boxes * sheet.extent)
        channels, *cells = sheet.values.shape
        fields = [
            ("features", "f2", (*cells, channels)),
            ("objects", "i4", cells),
            ("extents", "f4", (*cells, 4)),
        ]
        features = sheet.values.transpose(1, 2, 0).clip(-_HALF_LIMIT, _HALF_LIMIT)
        example = np.array((features, objects.reshape(cells), extents.reshape(*cells, 4)), fields)
        self._offsets[example.dtype].append(self._file.seek(0, os.SEEK_END))
        self._file.write(example.tobytes())

    def batch_count(self, size: int) -> int:
        return sum(-(-len(offsets) // size) for offsets in self._offsets.values())

    def batches(self, size: int, random: np.random.Generator) -> Iterator[Batch]:
        """One epoch, shuffled. The maps in a batch have one shape."""
        chunks = [
            (kind, chunk)
            for kind, offsets in self._offsets.items()
            for chunk in np.array_split(random.permutation(offsets), -(-len(offsets) // size))
        ]
        for at in random.permutation(len(chunks)):
            kind, offsets = chunks[at]
            content = b"".join(self._read(offset, kind.itemsize) for offset in offsets.tolist())
            examples = np.frombuffer(content, kind)
            yield Batch(*(examples[name].copy() for name in Batch._fields))

    def _read(self, offset: int, length: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(length)


def targets(
    points: Reals, stride: int, classes: Sequence[int], boxes: Reals
) -> tuple[NDArray[np.int32], Reals]:
    """Each cell's class, counted from 1, and extents. A cell in several boxes answers for the smallest."""
    objects, extents = np.full(len(points), BACKGROUND, np.int32), np.zeros((len(points), 4))
    for at in np.argsort(-sides(boxes).prod(-1), kind="stable"):
        inside = (np.abs(points - centres(boxes[at])) <= reach(boxes[at], stride)).all(-1)
        objects[inside] = 1 + classes[at]
        extents[inside] = to_extents(np.tile(boxes[at], (int(inside.sum()), 1)), points[inside], stride)
    return objects, extents
