"""What a trained box head says. Its graph, `boxes.onnx`, has these outputs for each cell of the trunk's map:

| `objects`   | logits: background, then each of a detector's classes, or else one for any object |
| `extents`   | the box: its centre less the cell's, over its own size; the logarithm of that size   |
| `score_map` | the classifier's own, on its own grid; a detector has no use for it                  |
"""

import msgspec
import numpy as np

from cnnreg.errors import ConflictError
from cnnreg.registry import Version
from cnnreg.registry.manifest import BOXES, Grid
from cnnreg.service.locating.boxes import Reals, centres, sides

FORMAT = 1
DETAILS = "boxes"  # the key in a manifest's details
_MAX_LOG_SIZE = 8


class Head(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    grid: Grid
    scales: tuple[int, ...]
    labels: tuple[str, ...] = ()  # a detector's classes
    images: int
    objects: int
    epochs: int
    seed: int


def head_of(version: Version) -> Head | None:
    if BOXES not in version.manifest.files:
        return None
    stored = version.manifest.details[DETAILS]
    if stored["format"] > FORMAT:
        raise ConflictError(f"the boxes of {version} were trained by a newer cnnreg; upgrade this one")
    return msgspec.convert(stored, Head)


def to_extents(boxes: Reals, points: Reals, stride: int) -> Reals:
    size = sides(boxes)
    return np.concatenate([(centres(boxes) - points) / np.maximum(size, stride), np.log(size / stride)], -1)


def from_extents(extents: Reals, points: Reals, stride: int) -> Reals:
    size = stride * np.exp(extents[:, 2:].clip(-_MAX_LOG_SIZE, _MAX_LOG_SIZE))
    middle = points + extents[:, :2] * np.maximum(size, stride)
    return np.concatenate([middle - size / 2, middle + size / 2], -1)


def reach(boxes: Reals, stride: int) -> Reals:
    """How far from a box's centre, along x and y, a cell answers for it. Even the smallest box has one."""
    return np.maximum(sides(boxes), stride) / 2
