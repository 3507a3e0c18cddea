"""A worker's side of shadows: it copies a share of the images that it has answered, and compares the results.

A shadow runs in a process of its own (`shadow_process`), on the CPU whatever the worker's device. The engine
can't interrupt a batch for a call that arrives, but the system can interrupt a process. And a candidate that
crashes, hangs or takes all of a GPU's memory then harms no caller.
"""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Pipe
from queue import Empty, SimpleQueue
from typing import NamedTuple

import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.registry import Registry, Route
from cnnreg.service.inference.batches import Array, ImageBatch, Results
from cnnreg.service.requests.ensemble import as_routed
from cnnreg.service.requests.messages import RunShadow
from cnnreg.service.requests.operations import Classify
from cnnreg.service.requests.traffic import TrafficLog

log = logging.getLogger(__name__)

# An image that finds the queue full, or waits this long in it, is dropped.
MAX_QUEUED_IMAGES, MAX_QUEUED_BYTES, MAX_WAIT_SECONDS = 1024, 64 * 2**20, 60.0
MAX_COPIED_BYTES = 16 * 2**20  # at once, since answers wait for the copy: about 2 ms
IDLE_SECONDS = 300.0  # without an image, after which the process ends and frees its memory
HANG_SECONDS = 600.0
RESTART_PAUSE_SECONDS = 10.0
_LULL_POLL_SECONDS = 0.005


class _Sample(NamedTuple):
    request: RunShadow
    against: str
    answered: Array  # each image's top class
    size: int  # bytes
    taken: float


class Shadows:
    """Queues sampled images, runs shadows on them and counts the outcomes. None starts while `must_wait`."""

    def __init__(self, registry: Registry, traffic: TrafficLog, must_wait: Callable[[], bool]) -> None:
        self._registry, self._traffic, self._must_wait = registry, traffic, must_wait
        self._samples = SimpleQueue[_Sample]()
        self._queued_images = self._queued_bytes = 0
        self._random, self._lock = np.random.default_rng(), threading.Lock()
        self._process: _ShadowProcess | None = None
        threading.Thread(target=self._work, name="shadows", daemon=True).start()

    def offer(self, route: Route, operation: Classify, images: ImageBatch, results: Results) -> None:
        """Queue the route's share of these answered images, as far as there is room. It never blocks."""
        assert route.shadow
        (due,) = (self._random.random(len(results.rows)) < route.share / 100).nonzero()
        if not len(due):
            return
        sizes = np.cumsum([images.data[row].nbytes for row in results.rows[due].tolist()])
        with self._lock:
            room = min(MAX_COPIED_BYTES, MAX_QUEUED_BYTES - self._queued_bytes)
            count = min(int(sizes.searchsorted(room, "right")), MAX_QUEUED_IMAGES - self._queued_images)
            size = int(sizes[count - 1]) if count else 0
            self._queued_images += count
            self._queued_bytes += size
        if count < len(due):
            self._traffic.missed(route.shadow, str(route.stable), len(due) - count)
        if count:
            # The originals are in a front end's arena, which reuses their place once they are answered.
            chosen, answered = (
                images.take(results.rows[due[:count]]),
                results.columns["classes"][due[:count], 0],
            )
            copies = chosen._replace(data=[each.copy() for each in chosen.data])
            request = RunShadow(as_routed(route.shadow, route), operation.for_loading(1), copies)
            self._samples.put(_Sample(request, str(route.stable), answered, size, time.monotonic()))

    def _work(self) -> None:
        while True:
            try:
                sample = self._samples.get(timeout=IDLE_SECONDS)
            except Empty:
                self._end_process()
                continue
            self._compare(sample)
            with self._lock:
                self._queued_images -= len(sample.answered)
                self._queued_bytes -= sample.size
            del sample

    def _compare(self, sample: _Sample) -> None:
        version, against, images = sample.request.version, sample.against, len(sample.answered)
        while (fresh := time.monotonic() < sample.taken + MAX_WAIT_SECONDS) and self._must_wait():
            time.sleep(_LULL_POLL_SECONDS)
        if not fresh:
            self._traffic.missed(version, against, images)
            return
        try:
            self._process = self._process or _ShadowProcess(self._registry)
            parts = self._process.run(sample.request)
        except (EOFError, OSError) as error:
            log.error(
                "the process that runs shadows stopped", extra={"model": str(version), "error": repr(error)}
            )
            self._traffic.missed(
                version, against, images, CnnregError("its process crashed, hung or was killed")
            )
            self._end_process()
            time.sleep(RESTART_PAUSE_SECONDS)
            return
        for rows, columns, errors, _ in parts:
            if len(rows):
                self._traffic.compared(version, against, sample.answered[rows], columns)
            for failure in errors.values():
                self._traffic.missed(version, against, 1, failure)

    def _end_process(self) -> None:
        if self._process:
            self._process.end()
        self._process = None


class _ShadowProcess:
    def __init__(self, registry: Registry) -> None:
        self._line, theirs = Pipe()
        self._line.send(registry)  # not an argument: it may hold a password
        with theirs:
            module, descriptor = f"{__package__}.shadow_process", theirs.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(descriptor)], pass_fds=[descriptor]
            )

    def run(self, request: RunShadow) -> list[Results]:
        self._line.send(request)
        if not self._line.poll(HANG_SECONDS):
            raise TimeoutError
        parts: list[Results] = self._line.recv()
        return parts

    def end(self) -> None:
        self._line.close()
        self._process.kill()
        self._process.wait()
