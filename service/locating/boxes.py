"""Boxes as arrays whose last axis is x0, y0, x1, y1."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.floating[Any]]


class Found(NamedTuple):
    label: int
    confidence: float
    corners: Reals  # as shares of the image's width and height


def centres(boxes: Reals) -> Reals:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def sides(boxes: Reals) -> Reals:
    return boxes[..., 2:] - boxes[..., :2]


def overlap(first: Reals, second: Reals) -> Reals:
    """Intersection over union. The arguments broadcast."""
    # Named and typed apart: as one expression, NumPy's overloads take mypy over a minute.
    starts: Reals = np.maximum(first[..., :2], second[..., :2])
    ends: Reals = np.minimum(first[..., 2:], second[..., 2:])
    intersection = (ends - starts).clip(min=0).prod(-1)
    union = sides(first).prod(-1) + sides(second).prod(-1) - intersection
    return np.asarray(intersection / np.maximum(union, np.finfo(np.float32).tiny))
