"""The process that runs a worker's shadows, on one core and only while nothing else wants it."""

import logging
import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from cnnreg.errors import CnnregError
from cnnreg.registry import Registry, Version
from cnnreg.service.inference.batches import Results
from cnnreg.service.inference.budget import Caller
from cnnreg.service.inference.cpu import CpuBackend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.jobs import explained
from cnnreg.service.inference.voting import VotingModel
from cnnreg.service.requests.messages import RunShadow
from cnnreg.service.requests.operations import Classify

MAX_MODELS = 8
RETRY_SECONDS = 60.0  # after a load has failed


class ShadowRunner:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # Threads inherit their maker's priority. This one keeps its own, or a load might never end.
        with ThreadPoolExecutor(1, initializer=_run_only_when_idle) as maker:
            self._engine = maker.submit(Engine, CpuBackend(1, for_load=False)).result()
        self._models: dict[object, tuple[VotingModel | CnnregError, float]] = {}  # with when it expires

    def run(self, request: RunShadow) -> list[Results]:
        version, operation, images = request
        model = self._model(version, operation)
        if isinstance(model, CnnregError):
            return [Results.failed(dict.fromkeys(range(len(images.data)), model))]
        arrivals = SimpleQueue[Results]()
        self._engine.submit(images, operation.reducer([model], images), Caller(), arrivals.put)
        parts = [arrivals.get()]
        while not parts[-1].last:
            parts.append(arrivals.get())
        return parts

    def _model(self, version: Version, operation: Classify) -> VotingModel | CnnregError:
        key = version, version.manifest.default_protocol, repr(version.thresholds), operation
        if key not in self._models or self._models[key][1] < time.monotonic():
            try:
                self._models[key] = operation.load(self._engine, version, self._registry.file), math.inf
            except Exception as error:
                self._models[key] = explained(error).with_traceback(None), time.monotonic() + RETRY_SECONDS
        entry = self._models[key] = self._models.pop(key)  # the most recently used goes last
        if len(self._models) > MAX_MODELS:
            del self._models[next(iter(self._models))]
        return entry[0]


def _run_only_when_idle() -> None:
    try:
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    except AttributeError, OSError:  # not Linux, or a sandbox
        os.nice(19)


def _read_until_closed(line: Connection, requests: SimpleQueue[RunShadow]) -> None:
    """On a thread, so that the process ends with its worker even in the middle of a batch."""
    with suppress(EOFError, OSError):
        while True:
            requests.put(line.recv())
    os._exit(0)


def main(line: Connection) -> None:
    logging.disable()  # errors travel to the worker, which reports them
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the first to be killed when memory runs out
    runner, requests = ShadowRunner(line.recv()), SimpleQueue[RunShadow]()
    threading.Thread(target=_read_until_closed, args=(line, requests), daemon=True).start()
    with suppress(OSError):
        while True:
            line.send(runner.run(requests.get()))


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
