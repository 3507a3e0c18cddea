"""The engine's parts on a GPU, timed in this process."""

import itertools
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cnnreg import Registry
from cnnreg.service.inference import views
from cnnreg.service.inference.batches import ImageBatch
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine, Observer
from cnnreg.service.requests.local import Loaded
from cnnreg.service.requests.operations import Classify


class Probe(Observer):
    """One model on one engine, with its largest batches planned."""

    def __init__(self, registry, model, device):
        self.engine, self.registry = Engine(open_backend(device), self), Registry(registry)
        self.version, self.batches = self.registry.resolve(model), defaultdict(list)
        self.loaded = self.load(Classify("center"))  # kept, or the next load would plan everything again
        (self.size, self.runner), *_ = self.loaded.models[0].passes[0].runners.items()
        self.runner.batch_size(10**6, ())
        for thread in threading.enumerate():
            if thread.name == "planning":
                thread.join()

    def batch(self, stage, model, size, waited, took):
        self.batches[stage].append((size, 1000 * took))

    def load(self, operation):
        return Loaded(self.engine, operation, [self.version], self.registry.file)

    def network_alone(self, seconds):
        """Views a second in full batches, from pixels that are on the device already."""
        image = ImageBatch.of([np.random.default_rng(0).integers(0, 256, (*self.size, 3), np.uint8)])
        sources, _ = self.engine.backend.decoders[-1].decode(
            image, views.whole(image.sizes)[..., views.STYLED_CANVAS]
        )
        rows, start = self.runner.batch_size(10**6, ()), time.perf_counter()
        batch = sources.repeat(rows), views.whole(image.sizes)[0].repeat(rows, axis=0)

        def count(_):
            total = 0
            while time.perf_counter() - start < seconds:
                total += len(self.runner.run(*batch, ["logits"])[0])
            return total

        with ThreadPoolExecutor(self.runner.depth) as threads:
            return sum(threads.map(count, range(self.runner.depth))) / (time.perf_counter() - start)

    def stream(self, tta, files, seconds):
        """Images a second through the Python API's path, and each stage's mean batch and milliseconds."""
        outcomes = self.load(operation := Classify(tta)).outcomes(operation, itertools.cycle(files))
        for duration in (0.5, seconds):
            self.batches.clear()
            start, count = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < duration:
                count += next(outcomes).views > 0
        means = {
            stage: np.mean(each, axis=0).round(1).tolist() for stage, each in self.batches.copy().items()
        }
        outcomes.close()
        return count / elapsed, means
