"""How an adaptive protocol's lead grows on each image, from which any threshold can be replayed."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.service.inference.batches import Array, Mask, Results
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.schedules import Reals
from cnnreg.service.inference.scores import best_classes
from cnnreg.service.inference.views import SIZE, TILES, Ints
from cnnreg.service.inference.voting import Voting, VotingModel
from cnnreg.service.requests.local import Content, each_outcome


class ReplayedAnswers(NamedTuple):
    """Each array has an entry for each image."""

    classes: Ints
    views: Ints
    work: Reals  # in crops


class Traces(NamedTuple):
    """Each array is [images, stages], and tells the state at the end of a stage."""

    classes: Ints  # that lead
    limits: Reals  # any lower threshold would stop here
    views: Ints  # so far
    work: Reals

    @classmethod
    def join(cls, parts: Iterable[Traces]) -> Traces:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Array | slice) -> Traces:
        return Traces._make(column[rows] for column in self)

    def in_full(self) -> ReplayedAnswers:
        return ReplayedAnswers(self.classes[:, -1], self.views[:, -1], self.work[:, -1])

    def stopped(self, threshold: float) -> ReplayedAnswers:
        at = np.arange(len(self.limits)), (self.limits > threshold).argmax(axis=1)
        return ReplayedAnswers(self.classes[at], self.views[at], self.work[at])

    def safe_thresholds(self) -> Reals:
        """For each image, the least threshold from which on it keeps the full protocol's class."""
        # No threshold stops at a stage whose limit is below an earlier one's.
        reachable = self.limits >= np.maximum.accumulate(self.limits, axis=1)
        wrong = self.classes != self.classes[:, -1:]
        return np.asarray(np.where(reachable & wrong, self.limits, 0).max(axis=1))


class Tracing(Voting):
    """Votes until the rest can't overturn the lead, which saves about half. Its columns are a `Traces`.

    It also ends where the threshold `enough` would stop, and takes that class for the full protocol's.
    """

    def __init__(self, model: VotingModel, sizes: Ints, enough: float) -> None:
        super().__init__([model], sizes, top=1)
        assert self.schedule is not None
        self.threshold = enough
        self._doubts, self._uncast, cast = self.schedule.doubts, self.schedule.uncast, self.schedule.cast[1:]
        shape, crop = (len(sizes), len(cast)), np.prod(model.version.manifest.preprocessing.crop_size)
        self._traces = Traces(
            np.zeros(shape, int), np.full(shape, np.inf), np.zeros(shape, int), np.zeros(shape)
        )
        for table, counts in zip(self._tables, cast.T, strict=True):
            is_cast = np.arange(table.shape[1])[:, None] < counts
            self._traces.views[...] += table[..., TILES] @ is_cast
            self._traces.work[...] += table[..., TILES] * table[..., SIZE].prod(axis=2) @ is_cast / crop

    def undecided(self, rows: Ints) -> Mask:
        stages, (classes, leads), traces = self._stage[rows], self._leaders(rows), self._traces
        doubts = self._doubts[stages]
        limits = np.divide(leads, doubts, out=np.full(len(rows), np.inf), where=doubts > 0)
        traces.classes[rows, stages - 1], traces.limits[rows, stages - 1] = classes, limits
        winners, sums = best_classes(self._sums["probabilities"][:, rows].sum(axis=0), 2)
        certain = sums[:, 0] - sums[:, -1] > self._uncast[stages]
        later = np.arange(traces.classes.shape[1]) >= stages[:, None]
        final = np.where(certain, winners[:, 0], classes)
        traces.classes[rows] = np.where(later, final[:, None], traces.classes[rows])
        return np.asarray(~certain & (doubts > 0) & (limits <= self.threshold))

    def results(self, rows: Ints) -> Results:
        results = super().results(rows)
        return results._replace(columns=self._traces.take(results.rows)._asdict())


def trace(
    engine: Engine, model: VotingModel, images: Iterable[Content], enough: float = math.inf
) -> Iterator[Traces | CnnregError]:
    """Each image's trace or error, in order."""

    def one_by_one(columns: Mapping[str, Array]) -> list[Traces]:
        traces = Traces(**columns)
        return [traces.take(slice(row, row + 1)) for row in range(len(traces.classes))]

    return each_outcome(engine, lambda batch: Tracing(model, batch.sizes, enough), one_by_one, images)
