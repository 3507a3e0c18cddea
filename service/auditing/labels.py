"""Judging each label by a linear classifier that was fitted to all the other images."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

Floats = NDArray[np.floating]
Indices = NDArray[np.intp]

_PENALTIES = (0.1, 0.3, 1, 3, 10, 30, 100)  # for features of length 1
_ROWS_FOR_TUNING = 2000
_ROWS_AT_ONCE = 4096
_SHARPNESS = (1.0, 100.0)  # the range of the factor that turns scores into logits


class Verdicts(NamedTuple):
    doubt: Floats  # higher for a label that is more likely wrong
    probability: Floats  # of the label
    suggestion: Indices  # the best other class
    suggestion_probability: Floats


def judge_labels(features: Floats, classes: Indices) -> Verdicts:
    """Leave-one-out cross-validation. `classes` run from 0, two at least, and `features` have length 1."""
    ridge = LeaveOneOut(features, classes)
    rows = np.random.default_rng(0).permutation(len(classes))[:_ROWS_FOR_TUNING]
    weights, truth = ridge.weights[rows], (np.arange(len(rows)), classes[rows])

    def squared_error(penalty: float) -> float:
        return float(weights @ np.square(ridge.scores(rows, penalty) - ridge.targets(rows)).sum(1))

    penalty = min(_PENALTIES, key=squared_error)
    tuning_scores = ridge.scores(rows, penalty)
    sharpness = minimize_scalar(
        lambda factor: -weights @ log_softmax(factor * tuning_scores, 1)[truth], bounds=_SHARPNESS
    ).x

    def verdicts(rows: Indices) -> Verdicts:
        scores, places = ridge.scores(rows, penalty), np.arange(len(rows))
        probabilities, own = softmax(sharpness * scores, 1), scores[places, classes[rows]]
        scores[places, classes[rows]] = -np.inf
        best = scores.argmax(1)
        # The label's score counts twice: on CIFAR that finds more wrong labels than it or the margin alone.
        doubt = scores[places, best] - 2 * own
        return Verdicts(doubt, probabilities[places, classes[rows]], best, probabilities[places, best])

    return Verdicts(*map(np.concatenate, zip(*map(verdicts, _blocks(len(classes))), strict=True)))


class LeaveOneOut:
    """Ridge regression onto one-hot classes, whose leave-one-out predictions have a closed form.

    Each class weighs the same in all, or a rare one would lose every image to its neighbours.
    """

    def __init__(self, features: Floats, classes: Indices) -> None:
        sizes = np.bincount(classes)
        self._features, self._classes, self._count = features, classes, len(sizes)
        self.weights = (len(classes) / len(sizes) / sizes)[classes]
        width = features.shape[1] + 1
        gram, moments = np.zeros((width, width)), np.zeros((width, len(sizes)))
        for rows in _blocks(len(classes)):
            weighted = self._inputs(rows).T * self.weights[rows]
            gram += weighted @ self._inputs(rows)
            moments += weighted @ self.targets(rows)
        self._variances, self._axes = np.linalg.eigh(gram)
        self._moments = self._axes.T @ moments

    def targets(self, rows: Indices) -> Floats:
        return np.asarray(np.equal.outer(self._classes[rows], np.arange(self._count)) - 1 / self._count)

    def scores(self, rows: Indices, penalty: float) -> Floats:
        """For each row, what a fit to all the others predicts."""
        projected = self._inputs(rows) @ self._axes
        shrunk = projected / (self._variances + penalty)
        leverage = (self.weights[rows] * (shrunk * projected).sum(1))[:, None]
        return np.asarray((shrunk @ self._moments - leverage * self.targets(rows)) / (1 - leverage))

    def _inputs(self, rows: Indices) -> Floats:
        """With a column of ones, for the bias."""
        return np.column_stack([self._features[rows], np.ones(len(rows))])


def _blocks(count: int) -> Iterator[Indices]:
    return (np.arange(start, min(start + _ROWS_AT_ONCE, count)) for start in range(0, count, _ROWS_AT_ONCE))
