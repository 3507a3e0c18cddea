"""The server's process for one device."""

import asyncio
import logging
import socket
import threading
import time
from contextlib import suppress
from typing import override

from cnnreg.errors import CnnregError
from cnnreg.registry import Version
from cnnreg.service.inference.backend import DeviceFaultError
from cnnreg.service.inference.cpu import PillowDecoder
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.metrics import DECODER_FALLBACKS, EngineMetrics
from cnnreg.service.requests.operations import AnyOperation, Classify, Model
from cnnreg.service.requests.pool import ModelPool
from cnnreg.service.requests.worker import Worker
from cnnreg.service.rpc.control import Started, SupervisorLine
from cnnreg.service.rpc.settings import Settings
from cnnreg.service.rpc.watchdog import until_stuck

log = logging.getLogger(__name__)

_FAULT_GRACE_SECONDS = 0.2


class _SupervisedPool(ModelPool):
    """Tells the supervisor of each load, which it might otherwise take for a hang."""

    def __init__(self, settings: Settings, engine: Engine, line: SupervisorLine) -> None:
        self._line = line
        super().__init__(settings.registry, engine, settings.memory_budget, settings.references)

    @override
    def _load_version(self, version: Version, operation: AnyOperation) -> Model:
        with self._line.loading():
            return super()._load_version(version, operation)


async def run_worker(settings: Settings, line: SupervisorLine, device: str, door: int) -> None:
    loop, give_up = asyncio.get_running_loop(), float("inf")

    def restart(error: DeviceFaultError) -> None:
        nonlocal give_up
        log.error("restarting after a device fault", extra={"error": str(error)})
        give_up = min(give_up, time.monotonic() + _FAULT_GRACE_SECONDS)
        loop.call_soon_threadsafe(line.stop.set)

    async def watch() -> None:
        limit = settings.hang_seconds
        await until_stuck(limit, lambda target: device == "cpu" or isinstance(target, PillowDecoder))
        line.send(CnnregError(f"a batch on {device} is stuck"))

    cores = max(1, settings.cores // len(settings.devices))
    engine = Engine(open_backend(device, cores, on_fallback=DECODER_FALLBACKS.inc), EngineMetrics())
    pool, watchdog = _SupervisedPool(settings, engine, line), asyncio.create_task(watch())
    for reference in settings.references:
        try:
            await asyncio.to_thread(pool.pin, reference, Classify().for_loading(1))
        except CnnregError as error:
            if not settings.restarted:
                raise
            log.error("can't load; serving the others", extra={"reference": reference, "error": str(error)})

    worker = Worker(engine, pool, restart)
    threading.Thread(target=_accept, args=(door, worker, line), name="accept", daemon=True).start()
    line.send(Started(engine.backend.description))
    await line.stop.wait()
    watchdog.cancel()
    while worker.busy and time.monotonic() < give_up:
        await asyncio.sleep(0.02)


def _accept(descriptor: int, worker: Worker, line: SupervisorLine) -> None:
    with suppress(OSError), socket.socket(fileno=descriptor) as door:
        while not line.stop.is_set():
            for link in socket.recv_fds(door, 1, 1)[1]:
                sock = socket.socket(fileno=link)
                threading.Thread(target=worker.serve, args=[sock], name="link", daemon=True).start()
