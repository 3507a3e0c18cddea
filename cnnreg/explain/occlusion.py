"""Zeiler and Fergus's occlusion test: classify a photo again for each place of a grey square."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cnnreg.errors import UsageError
from cnnreg.explain.photos import Centres, Heat, Photo
from cnnreg.explain.windows import Window, WindowClassifier
from cnnreg.service.inference.batches import Floats, Pixels

MAX_PLACES = 20_000


@dataclass(frozen=True)
class Occlusion:
    probability: Heat  # of the class, by the square's centre
    top_classes: NDArray[np.intp]  # for the same cells
    side: int


def occlude(
    classifier: WindowClassifier, photo: Photo, index: int, side: int | None = None, step: int | None = None
) -> Occlusion:
    """`side` and `step` are in pixels of the photo once it is fitted to the network's crop."""
    crop = min(classifier.preprocessing.crop_size)
    side = side or max(1, crop * 2 // 7)
    step = step or max(1, side // 3)
    if side >= crop:
        raise UsageError(f"a square of {side} hides all that the network sees; keep it under {crop}")
    if step > side:
        raise UsageError(f"steps of {step} would leave gaps between squares of {side}; give a smaller --step")
    pixels = photo.fitted(classifier.preprocessing)
    ys, xs = (_centres(length, step) for length in pixels.shape[:2])
    if (places := len(ys) * len(xs)) > MAX_PLACES:
        raise UsageError(f"{places:,} places are too many ({MAX_PLACES:,} at most); give a larger --step")

    windows = classifier.windows(pixels)
    uncovered = classifier.classify([pixels[window] for window in windows])
    squares = ((_span(y, side), _span(x, side)) for y, x in product(ys, xs))
    outcomes = _probabilities(classifier, pixels, windows, uncovered, squares)
    probability, top_classes = np.empty((len(ys), len(xs)), np.float32), np.empty((len(ys), len(xs)), np.intp)
    for at, probabilities in enumerate(tqdm(outcomes, "Occluding", places, leave=False, disable=None)):
        probability.flat[at], top_classes.flat[at] = probabilities[index], probabilities.argmax()
    return Occlusion(Heat(pixels, ys, xs, probability), top_classes, side)


def _probabilities(
    classifier: WindowClassifier,
    pixels: Pixels,
    windows: list[Window],
    uncovered: Floats,
    squares: Iterator[Window],
) -> Iterator[Floats]:
    """For each square in turn. Only the windows that it touches go through the network again."""
    grey = classifier.grey
    while batch := list(islice(squares, classifier.engine.backend.capacity.window)):
        crops, touched = [], np.zeros((len(batch), len(windows)), bool)
        for (row, square), (column, window) in product(enumerate(batch), enumerate(windows)):
            if overlap := _overlap(square, window):
                touched[row, column] = True
                crops.append(pixels[window].copy())
                crops[-1][overlap] = grey
        by_window = np.tile(uncovered, (len(batch), 1, 1))
        by_window[touched] = classifier.classify(crops)
        yield from by_window.max(axis=1)


def _centres(length: int, step: int) -> Centres:
    """A row of cells that covers the length and overhangs both ends alike."""
    count = math.ceil(length / step)
    middle, reach = (length - 1) / 2, step * (count - 1) / 2
    return np.linspace(middle - reach, middle + reach, count)


def _span(centre: float, side: int) -> slice:
    start = math.floor(centre + 1 - side / 2)
    return slice(start, start + side)


def _overlap(square: Window, window: Window) -> Window | None:
    """In the window's own coordinates."""
    rows, columns = (
        slice(max(inner.start, outer.start) - outer.start, min(inner.stop, outer.stop) - outer.start)
        for inner, outer in zip(square, window, strict=True)
    )
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None
