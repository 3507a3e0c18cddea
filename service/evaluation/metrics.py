"""The figures that `train` and `evaluate` give, from true and answered classes. Shares run from 0 to 1."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import msgspec
import numpy as np
from numpy.typing import NDArray

from cnnreg.service.evaluation.statistics import Interval, interval, mean_interval

Classes = NDArray[np.integer]

CALIBRATION_BINS = 15  # of equal width, as in Guo et al. 2017
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
FEW_IMAGES = 10  # in a class; with fewer, its recall's interval can span over half of the scale


class ClassFigures(msgspec.Struct, frozen=True, kw_only=True):
    """One class. Recall is None where it has no images, and precision where it was never the answer."""

    index: int
    label: str
    images: int
    predicted: int
    right: int
    recall: float | None
    recall_interval: Interval | None
    precision: float | None
    precision_interval: Interval | None


class ByClass(msgspec.Struct, frozen=True, kw_only=True):
    """Figures in which a rare class counts as much as a common one."""

    balanced_accuracy: float  # the mean recall of the classes that have images
    balanced_interval: Interval
    majority: float  # the top-1 accuracy of always answering the commonest class
    classes: list[ClassFigures]  # those that have images or answers, in the model's order
    confusion: list[tuple[int, int, int]]  # the matrix's cells above zero: true class, answer, images

    def worst(self, most: int) -> list[ClassFigures]:
        """Classes that have images, from the lowest recall; of equals, the larger first."""
        measured = (each for each in self.classes if each.images)
        return sorted(measured, key=lambda each: (each.recall, -each.images))[:most]

    def matrix(self) -> list[list[int]]:
        """The whole confusion matrix, with a row and a column for each of `classes`."""
        cells = {(truth, answer): count for truth, answer, count in self.confusion}
        return [[cells.get((row.index, each.index), 0) for each in self.classes] for row in self.classes]

    def taken_for(self, row: ClassFigures, most: int = 3) -> list[tuple[str, int]]:
        """A class's commonest wrong answers, with their counts."""
        labels = {each.index: each.label for each in self.classes}
        wrong = [(labels[answer], n) for truth, answer, n in self.confusion if truth == row.index != answer]
        return sorted(wrong, key=lambda pair: -pair[1])[:most]


class Coverage(msgspec.Struct, frozen=True, kw_only=True):
    """What comes of accepting only the answers whose probability reaches a threshold."""

    threshold: float
    coverage: float  # the share of the images that are accepted
    accuracy: float | None  # among those
    accuracy_interval: Interval | None


def by_class(truth: Classes, answers: Classes, labels: Sequence[str]) -> ByClass:
    images, predicted, right = (
        np.bincount(values, minlength=len(labels)).tolist()
        for values in (truth, answers, truth[truth == answers])
    )
    classes = []
    for index in np.union1d(truth, answers).tolist():
        recall, recall_interval = _share(right[index], images[index])
        precision, precision_interval = _share(right[index], predicted[index])
        figures = ClassFigures(
            index=index,
            label=labels[index],
            images=images[index],
            predicted=predicted[index],
            right=right[index],
            recall=recall,
            recall_interval=recall_interval,
            precision=precision,
            precision_interval=precision_interval,
        )
        classes.append(figures)
    measured = [each for each in classes if each.images]
    cells = Counter(zip(truth.tolist(), answers.tolist(), strict=True))
    return ByClass(
        balanced_accuracy=balanced_accuracy(truth, truth == answers),
        balanced_interval=mean_interval([c.right for c in measured], [c.images for c in measured]),
        majority=max(images) / len(truth),
        classes=classes,
        confusion=sorted((row, column, count) for (row, column), count in cells.items()),
    )


def balanced_accuracy(truth: Classes, right: NDArray[np.bool_]) -> float:
    images = np.bincount(truth)
    return fmean(np.bincount(truth, right)[images > 0] / images[images > 0])


def calibration_error(confidence: NDArray[np.floating], right: NDArray[np.bool_]) -> float:
    """The mean gap between the top probability and the accuracy of images with about that probability."""
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], confidence)
    return float(np.abs(np.bincount(bins, confidence - right)).sum() / len(right))


def coverage(confidence: NDArray[np.floating], right: NDArray[np.bool_]) -> list[Coverage]:
    table = []
    for threshold in THRESHOLDS:
        accepted = right[confidence >= threshold]
        accuracy, bounds = _share(int(accepted.sum()), len(accepted))
        share = len(accepted) / len(right)
        table.append(
            Coverage(threshold=threshold, coverage=share, accuracy=accuracy, accuracy_interval=bounds)
        )
    return table


def _share(right: int, count: int) -> tuple[float | None, Interval | None]:
    return (right / count, interval(right, count)) if count else (None, None)
