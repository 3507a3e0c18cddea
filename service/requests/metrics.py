"""Prometheus metrics. Each process counts for itself, and the supervisor serves the sums."""

import threading
import time
from collections import deque
from functools import cache

from prometheus_client import Counter, Histogram

from cnnreg.service.inference.engine import Observer

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)

CALLS = Counter("cnnreg_calls", "Finished calls", ["method", "status"])
CALL_SECONDS = Histogram("cnnreg_call_seconds", "From request to response", ["method"], buckets=_SECONDS)
IMAGES = Counter("cnnreg_images", "Images answered", ["model"])
IMAGE_ERRORS = Counter("cnnreg_image_errors", "Images that got an error", ["model", "reason"])
VIEWS = Counter("cnnreg_views", "Views run through a network", ["model"])
BATCH_SIZE = Histogram("cnnreg_batch_size", "Items in a batch", ["stage", "model"], buckets=_SIZES)
QUEUE_SECONDS = Histogram(
    "cnnreg_queue_seconds", "How long a batch's first item waited", ["stage", "model"], buckets=_SECONDS
)
STAGE_SECONDS = Histogram(
    "cnnreg_stage_seconds", "How long a batch took", ["stage", "model"], buckets=_SECONDS
)
LOAD_FAILURES = Counter("cnnreg_load_failures", "Versions that failed to load", ["model", "reason"])
DECODER_FALLBACKS = Counter("cnnreg_decoder_fallbacks", "JPEGs that Pillow read after a GPU had tried")
REGISTRY_ERRORS = Counter("cnnreg_registry_errors", "Failed polls of the registry")


class Utilization(Observer):
    """How much of its recent time an engine has spent on batches."""

    WINDOW_SECONDS = 10

    def __init__(self) -> None:
        self._started = self._last_end = time.monotonic()
        self._seconds = deque[list[float]](maxlen=self.WINDOW_SECONDS + 1)  # its start, busy time and views
        self._lock = threading.Lock()

    def batch(self, stage: str, model: str, size: int, waited: float, took: float) -> None:
        with self._lock:
            now = time.monotonic()
            if not self._seconds or now >= self._seconds[-1][0] + 1:
                self._seconds.append([now, 0, 0])
            self._seconds[-1][1] += min(took, now - self._last_end)  # batches overlap
            self._seconds[-1][2] += size * (stage == "network")
            self._last_end = now

    def recent(self) -> tuple[float, float]:
        """The share of the time that it was busy, and views a second."""
        with self._lock:
            now = time.monotonic()
            span = min(self.WINDOW_SECONDS, now - self._started)
            seconds = [each for each in self._seconds if each[0] >= now - span]
            return min(1, sum(each[1] for each in seconds) / span), sum(each[2] for each in seconds) / span


class EngineMetrics(Utilization):
    def batch(self, stage: str, model: str, size: int, waited: float, took: float) -> None:
        super().batch(stage, model, size, waited, took)
        sizes, waits, times = _histograms(stage, model)
        sizes.observe(size)
        waits.observe(waited)
        times.observe(took)
        if stage == "network":
            VIEWS.labels(model).inc(size)


@cache
def _histograms(stage: str, model: str) -> list[Histogram]:
    return [each.labels(stage, model) for each in (BATCH_SIZE, QUEUE_SECONDS, STAGE_SECONDS)]
