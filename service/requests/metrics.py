"""Prometheus metrics. Each process counts for itself, and the supervisor serves the sums."""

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


class EngineMetrics(Observer):
    def batch(self, stage: str, model: str, size: int, waited: float, took: float) -> None:
        BATCH_SIZE.labels(stage, model).observe(size)
        QUEUE_SECONDS.labels(stage, model).observe(waited)
        STAGE_SECONDS.labels(stage, model).observe(took)
        if stage == "network":
            VIEWS.labels(model).inc(size)
