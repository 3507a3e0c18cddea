"""Boxes with no training: the region around the peak of a class's map (Zhou et al. 2016)."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cnnreg.registry.manifest import Activation
from cnnreg.service.inference.scores import ACTIVATIONS
from cnnreg.service.locating.boxes import Found, Reals
from cnnreg.service.locating.scanning import Sheet

# How far from a map's floor to its peak the region's edge lies.
LEVEL = 0.35
_RASTER_SIDE = 64

Mask = NDArray[np.bool_]


def class_map_boxes(
    scores: Sequence[Sheet], maps: Sequence[Sheet], count: int, activation: Activation = "softmax"
) -> list[Found]:
    """One box for each of the `count` best classes, with the probability that `multi-scale` would give."""
    probabilities = np.mean(
        [ACTIVATIONS[activation](sheet.values.mean(axis=(1, 2)), 0) for sheet in scores], axis=0
    )
    raster = maps[0].canvas.with_short_side(_RASTER_SIDE)
    # Under a softmax only differences between logits matter, so each class is set against the average one.
    layers = [
        (
            _to_raster(sheet.ys / sheet.canvas.height, raster.height),
            sheet.values - sheet.values.mean(axis=0) if activation == "softmax" else sheet.values,
            _to_raster(sheet.xs / sheet.canvas.width, raster.width).T,
        )
        for sheet in maps
    ]
    found = []
    for label in np.argsort(-probabilities, kind="stable")[:count].tolist():
        heat = np.mean([down @ values[label] @ across for down, values, across in layers], axis=0)
        found.append(Found(label, float(probabilities[label]), box_around_peak(heat)))
    return found


def box_around_peak(heat: Reals) -> Reals:
    floor = heat.min()
    strong = heat >= floor + LEVEL * (heat.max() - floor)
    region = np.zeros_like(strong)
    region.flat[heat.argmax()] = True
    while ((grown := _spread(_spread(region, strong).T, strong.T).T) != region).any():
        region = grown
    rows, columns = region.nonzero()
    corners = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    return np.asarray(np.divide(corners, heat.shape[::-1] * 2))


def _spread(region: Mask, within: Mask) -> Mask:
    """Grow a region along its rows, as far as `within` runs unbroken."""
    starts = ~within
    starts[:, 0] = True
    runs = starts.cumsum().reshape(within.shape)
    reached = np.zeros(runs.size + 1, bool)
    reached[runs[region]] = True
    return np.asarray(reached[runs] & within)


def _to_raster(centres: Reals, count: int) -> Reals:
    """From cells at these shares of a side to `count` even steps along it."""
    return interpolation(centres, (np.arange(count) + 0.5) / count)


def interpolation(centres: Reals, places: Reals) -> Reals:
    """The matrix that takes values at `centres` to `places`: linear between them, and level past the ends."""
    cells = np.arange(len(centres))
    at = np.interp(places, centres, cells)
    return np.asarray(1 - np.abs(at[:, None] - cells), np.float32).clip(min=0)
