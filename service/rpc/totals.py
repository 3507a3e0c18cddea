"""Adds up the metrics of several processes. Prometheus's own way needs files, and so a sound TMPDIR."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prometheus_client import REGISTRY, Metric
from prometheus_client.registry import Collector


class Series(NamedTuple):
    family: tuple[str, str, str]  # its name, description and type
    name: str
    labels: tuple[tuple[str, str], ...]


Samples = dict[Series, float]


def sample() -> Samples:
    """This process's counters and histograms."""
    return {
        Series((family.name, family.documentation, family.type), name, tuple(labels.items())): value
        for family in REGISTRY.collect()
        if family.name.startswith("cnnreg_")
        for name, labels, value, *_ in family.samples
        if not name.endswith("_created")
    }


def added(parts: Iterable[Samples]) -> Samples:
    total = Counter[Series]()
    for part in parts:
        total.update(part)
    return dict(total)


class MetricTotals(Collector):
    def __init__(self, gather: Callable[[], Iterable[Samples]]) -> None:
        self._gather = gather

    def collect(self) -> Iterable[Metric]:
        total = added(self._gather())
        families = {family: Metric(*family) for family in dict.fromkeys(each.family for each in total)}
        for (family, name, labels), value in total.items():
            families[family].add_sample(name, dict(labels), value)
        return families.values()
