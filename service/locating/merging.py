"""OverFeat's way from a box at every location and scale to a few: merge them, and add up confidence."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from cnnreg.registry.manifest import Activation
from cnnreg.service.inference.scores import ACTIVATIONS, softmax
from cnnreg.service.locating.boxes import Found, Reals, centres, overlap, sides
from cnnreg.service.locating.head import from_extents, reach
from cnnreg.service.locating.scanning import Scan, Sheet

# Boxes whose mismatch is below this are one object.
MERGE_BELOW = 0.75
# A detector's cell votes for a class from this probability up.
FAINTEST_VOTE = 0.02
# Boxes of different classes that overlap this much are rival names for one object.
_RIVAL_OVERLAP = 0.7
_MOST_VOTES = 20_000
_MOST_MERGES = 1000
_FEWEST_MERGES = 5


def regressed_boxes(scan: Scan, count: int, activation: Activation = "softmax") -> list[Found]:
    """The shared regressor's boxes for the `count` best classes. A vote is the class's score there."""
    chances = [ACTIVATIONS[activation](sheet.values, 0) for sheet in scan["score_map"]]
    labels = np.argsort(-np.mean([each.mean(axis=(1, 2)) for each in chances], axis=0), kind="stable")[:count]
    votes = []
    for objects, windows, chance in zip(scan["objects"], scan["score_map"], chances, strict=True):
        rows, columns = _nearest(windows.ys, objects.ys), _nearest(windows.xs, objects.xs)
        votes.append(
            (chance[np.ix_(labels, rows, columns)] * softmax(objects.values)[1]).reshape(len(labels), -1)
        )
    boxes = _predicted(scan["extents"])
    found = []
    for rank, (label, weights) in enumerate(
        zip(labels.tolist(), np.concatenate(votes, axis=1), strict=True), 1
    ):
        # Fewer for each runner-up, or the work would grow with the square of `count`.
        for box, total in merge(boxes, weights, max(count // rank, _FEWEST_MERGES)):
            found.append(Found(label, total / _voters(box, scan["extents"]), box))
    return found


def detected_boxes(scan: Scan) -> list[Found]:
    chances = [softmax(sheet.values)[1:].reshape(len(sheet.values) - 1, -1) for sheet in scan["objects"]]
    votes, boxes = np.concatenate(chances, axis=1), _predicted(scan["extents"])
    labels, cells = (votes >= FAINTEST_VOTE).nonzero()
    strongest = np.argsort(-votes[labels, cells], kind="stable")[:_MOST_VOTES]
    labels, cells = labels[strongest], cells[strongest]
    found = []
    for label in np.unique(labels).tolist():
        own = cells[labels == label]
        for box, total in merge(boxes[own], votes[label, own], _MOST_MERGES):
            found.append(Found(label, total / _voters(box, scan["extents"]), box))
    return found


def without_rivals(ranked: Iterable[Found]) -> Iterator[Found]:
    """Each object under its best class only."""
    kept = np.zeros((0, 4))
    for found in ranked:
        if overlap(found.corners, kept).max(initial=0) < _RIVAL_OVERLAP:
            kept = np.vstack([kept, found.corners])
            yield found


def merge(boxes: Reals, weights: Reals, most: int) -> Iterator[tuple[Reals, float]]:
    """Up to `most` groups of matching boxes, each as its weighted mean and its total weight.

    The paper merges the closest pair again and again, in cubic time. Here the strongest box left gathers
    those that match it, and their mean gathers once more.
    """
    for _ in range(most):
        if not weights.any():
            return
        seed = weights.argmax()
        mean = boxes[seed]
        for _ in range(2):
            members = mismatch(mean, boxes) < MERGE_BELOW
            members[seed] = True
            mean = np.average(boxes[members], axis=0, weights=weights[members])
        yield mean, float(weights[members].sum())
        boxes, weights = boxes[~members], weights[~members]


def mismatch(box: Reals, others: Reals) -> Reals:
    """The distance between centres in mean diagonals, plus the share of the union that is not common."""
    diagonal = (np.hypot(*sides(box)) + np.hypot(*sides(others).T)) / 2
    distance = np.hypot(*(centres(others) - centres(box)).T)
    return np.asarray(distance / np.maximum(diagonal, 1e-9) + 1 - overlap(box, others))


def _predicted(extents: Sequence[Sheet]) -> Reals:
    """Every cell's box, as shares of the image."""
    boxes = [
        from_extents(sheet.values.reshape(4, -1).T, sheet.points, sheet.stride) / sheet.extent
        for sheet in extents
    ]
    return np.concatenate(boxes).clip(0, 1)


def _voters(box: Reals, sheets: Sequence[Sheet]) -> float:
    """How many cells answer for such a box. Totals are divided by it, or large objects would always win."""
    return sum(float((2 * reach(box * sheet.extent, sheet.stride) / sheet.stride).prod()) for sheet in sheets)


def _nearest(places: Reals, to: Reals) -> NDArray[np.intp]:
    return np.searchsorted((places[1:] + places[:-1]) / 2, to)
