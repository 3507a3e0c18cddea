"""What each version makes of live traffic, as counts. No image is kept.

A worker counts, since every front end's calls pass through it. `status` adds up the workers' counts.
"""

import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from cnnreg.records import Change, ClassCount, ShadowComparison, Traffic
from cnnreg.registry import Version
from cnnreg.registry.records import Role
from cnnreg.service.inference.batches import Array

MAX_SOURCES = 64  # for each worker; the one that has been quiet longest is forgotten
CONFIDENCE_BINS = 10
MAX_CLASS_SERIES = 50  # in Prometheus, for one source; more classes are counted in ranges
MAX_LISTED_CLASSES, MAX_LISTED_CHANGES = 1000, 20
_MAX_CHANGES = 10_000  # distinct pairs of classes; the rarer half is then forgotten
# Counting takes about 30 µs however few the images, so answers wait until they hold this many scores.
_PENDING_SCORES = 2048


class VersionRole(NamedTuple):
    """Whose answers are counted together."""

    model: str
    role: Role
    against: str = ""  # for a shadow, the version that answered


@dataclass
class Counts:
    labels: tuple[str, ...]
    classes: Array  # images by top class
    confidence: Array = field(default_factory=lambda: np.zeros(CONFIDENCE_BINS, np.int64))
    confidence_sum: float = 0
    unfamiliar: int | None = None
    # The rest is for a shadow.
    disagreements: int = 0
    changes: Counter[tuple[int, int]] = field(default_factory=Counter)  # the answered class, and its own
    dropped: int = 0
    failed: int = 0
    error: str = ""

    @property
    def images(self) -> int:
        return int(self.classes.sum())

    def add_answers(self, classes: Array, scores: Array, unfamiliar: Array | None) -> None:
        """Of each image, its top class and score."""
        self.classes += np.bincount(classes, minlength=len(self.classes))
        # A bin includes its upper edge, as in Prometheus.
        bins = (np.ceil(scores * CONFIDENCE_BINS).astype(np.int64) - 1).clip(0, CONFIDENCE_BINS - 1)
        self.confidence += np.bincount(bins, minlength=CONFIDENCE_BINS)
        self.confidence_sum += float(scores.sum(dtype=np.float64))
        if unfamiliar is not None:
            self.unfamiliar = (self.unfamiliar or 0) + int(unfamiliar.sum())

    def add_comparisons(self, answered: Array, classes: Array) -> None:
        differ = answered != classes
        self.disagreements += int(differ.sum())
        self.changes.update(zip(answered[differ].tolist(), classes[differ].tolist(), strict=True))
        if len(self.changes) > _MAX_CHANGES:
            self.changes = Counter(dict(self.changes.most_common(_MAX_CHANGES // 2)))

    def __add__(self, other: Counts) -> Counts:
        told = [each.unfamiliar for each in (self, other) if each.unfamiliar is not None]
        summed = ("classes", "confidence", "confidence_sum", "disagreements", "changes", "dropped", "failed")
        return Counts(
            labels=self.labels,
            unfamiliar=sum(told) if told else None,
            error=self.error or other.error,
            **{name: getattr(self, name) + getattr(other, name) for name in summed},
        )


class TrafficLog(Collector):
    """One worker's counts. Thread-safe."""

    def __init__(self) -> None:
        self._counts = OrderedDict[VersionRole, Counts]()
        self._pending: dict[tuple[Version, Role], list[tuple[Array, Array, Array | None]]] = {}
        self._pending_scores = 0
        self._lock = threading.Lock()

    def answered(self, version: Version, role: Role, columns: Mapping[str, Array]) -> None:
        """Take the results of `Classify`. A call waits for this, so it seldom does more than append."""
        answers = columns["classes"], columns["scores"], columns.get("unfamiliar")
        with self._lock:
            self._pending.setdefault((version, role), []).append(answers)
            self._pending_scores += answers[0].size
            if self._pending_scores >= _PENDING_SCORES:
                self._count_pending()

    def compared(self, shadow: Version, against: str, answered: Array, columns: Mapping[str, Array]) -> None:
        """Take a shadow's results, and the classes with which the same images were answered."""
        with self._lock:
            counts, classes = self._counts_of(shadow, "shadow", against), columns["classes"][:, 0]
            counts.add_answers(classes, columns["scores"][:, 0], columns.get("unfamiliar"))
            counts.add_comparisons(answered, classes)

    def missed(self, shadow: Version, against: str, images: int, error: Exception | None = None) -> None:
        """Count images that a shadow failed on, or without an error, that were dropped."""
        with self._lock:
            counts = self._counts_of(shadow, "shadow", against)
            if error is None:
                counts.dropped += images
            else:
                counts.failed, counts.error = counts.failed + images, str(error)

    def snapshot(self) -> dict[VersionRole, Counts]:
        with self._lock:
            self._count_pending()
            return {
                source: replace(
                    each,
                    classes=each.classes.copy(),
                    confidence=each.confidence.copy(),
                    changes=each.changes.copy(),
                )
                for source, each in self._counts.items()
            }

    def collect(self) -> Iterator[Metric]:
        names = ["model", "role"]
        predictions = CounterMetricFamily(
            "cnnreg_predictions", "Images by top class", labels=[*names, "class"]
        )
        confidence = HistogramMetricFamily("cnnreg_confidence", "The top class's probability", labels=names)
        unfamiliar = CounterMetricFamily(
            "cnnreg_unfamiliar", "Images unlike the training images", labels=names
        )
        shadowed = CounterMetricFamily(
            "cnnreg_shadow_images",
            "Images that were due for a shadow",
            labels=["model", "against", "outcome"],
        )
        snapshot = self.snapshot()
        for (model, role), counts in _added((source[:2], each) for source, each in snapshot.items()).items():
            for name, images in _class_series(counts).items():
                predictions.add_metric([model, role, name], images)
            totals = enumerate(counts.confidence.cumsum().tolist(), 1)
            buckets = [(str(edge / CONFIDENCE_BINS), total) for edge, total in totals]
            confidence.add_metric([model, role], [*buckets, ("+Inf", counts.images)], counts.confidence_sum)
            if counts.unfamiliar is not None:
                unfamiliar.add_metric([model, role], counts.unfamiliar)
        for (model, _, against), counts in snapshot.items():
            outcomes = {
                "agreed": counts.images - counts.disagreements,
                "disagreed": counts.disagreements,
                "dropped": counts.dropped,
                "failed": counts.failed,
            }
            for outcome, images in outcomes.items() if against else ():
                shadowed.add_metric([model, against, outcome], images)
        yield from (predictions, confidence, unfamiliar, shadowed)

    def _count_pending(self) -> None:
        for (version, role), batches in self._pending.items():
            classes, scores, unfamiliar = zip(*batches, strict=True)
            flags = [each for each in unfamiliar if each is not None]  # only some of its graphs may tell
            best, confidence = (
                np.concatenate([each[:, 0] for each in column]) for column in (classes, scores)
            )
            self._counts_of(version, role).add_answers(
                best, confidence, np.concatenate(flags) if flags else None
            )
        self._pending, self._pending_scores = {}, 0

    def _counts_of(self, version: Version, role: Role, against: str = "") -> Counts:
        source, labels = VersionRole(str(version), role, against), version.manifest.labels
        if source not in self._counts:
            self._counts[source] = Counts(labels, np.zeros(len(labels), np.int64))
            if len(self._counts) > MAX_SOURCES:
                self._counts.popitem(last=False)
        self._counts.move_to_end(source)
        return self._counts[source]


def summarise(snapshots: Iterable[Mapping[VersionRole, Counts]]) -> list[Traffic]:
    """The sum of several workers' counts, by name and number."""

    def order(source: VersionRole) -> tuple[object, ...]:
        name, _, number = source.model.partition(":")
        return name, int(number), source

    totals = _added(pair for each in snapshots for pair in each.items())
    return [_traffic(source, totals[source]) for source in sorted(totals, key=order)]


def _added[Key](pairs: Iterable[tuple[Key, Counts]]) -> dict[Key, Counts]:
    totals: dict[Key, Counts] = {}
    for key, counts in pairs:
        totals[key] = totals[key] + counts if key in totals else counts
    return totals


def _traffic(source: VersionRole, counts: Counts) -> Traffic:
    labels, commonest = counts.labels, np.argsort(-counts.classes, kind="stable")[:MAX_LISTED_CLASSES]
    changes = counts.changes.most_common(MAX_LISTED_CHANGES)
    comparison = ShadowComparison(
        against=source.against,
        disagreements=counts.disagreements,
        changes=[Change(labels[answered], labels[own], images) for (answered, own), images in changes],
        dropped=counts.dropped,
        failed=counts.failed,
        error=counts.error,
    )
    return Traffic(
        model=source.model,
        role=source.role,
        images=counts.images,
        classes=[ClassCount(at, labels[at], int(counts.classes[at])) for at in commonest.tolist()],
        confidence=counts.confidence_sum / max(counts.images, 1),
        confidence_histogram=counts.confidence.tolist(),
        unfamiliar=counts.unfamiliar,
        shadow=comparison if source.against else None,
    )


def _class_series(counts: Counts) -> Counter[str]:
    """Images by label, or by range of indices. Either way every worker and version has the same series."""
    classes = len(counts.labels)
    width = -(-classes // MAX_CLASS_SERIES)
    starts, series = range(0, classes, width), Counter[str]()
    for start, images in zip(starts, np.add.reduceat(counts.classes, starts).tolist(), strict=True):
        series[counts.labels[start] if width == 1 else f"{start}-{min(start + width, classes) - 1}"] += images
    return series
