"""The server's process for one device."""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cnnreg.errors import CnnregError
from cnnreg.service.inference.backend import DeviceFaultError
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.metrics import DECODER_FALLBACKS, EngineMetrics
from cnnreg.service.requests.operations import Classify
from cnnreg.service.requests.pool import ModelPool
from cnnreg.service.requests.worker import Worker
from cnnreg.service.rpc.settings import Settings

log = logging.getLogger(__name__)

_FAULT_GRACE_SECONDS = 0.2


async def run_worker(
    settings: Settings, device: str, path: Path, *, stop: asyncio.Event, ready: Callable[[str], None]
) -> None:
    loop, give_up = asyncio.get_running_loop(), float("inf")

    def restart(error: DeviceFaultError) -> None:
        nonlocal give_up
        log.error("restarting after a device fault", extra={"error": str(error)})
        give_up = min(give_up, time.monotonic() + _FAULT_GRACE_SECONDS)
        loop.call_soon_threadsafe(stop.set)

    cores = max(1, settings.cores // len(settings.devices))
    engine = Engine(open_backend(device, cores, on_fallback=DECODER_FALLBACKS.inc), EngineMetrics())
    pool = ModelPool(settings.registry, engine, settings.memory_budget, settings.references)
    for reference in settings.references:
        try:
            await asyncio.to_thread(pool.pin, reference, Classify().for_loading(1))
        except CnnregError as error:
            if not settings.restarted:
                raise
            log.error("can't load; serving the others", extra={"reference": reference, "error": str(error)})

    worker = Worker(engine, pool, restart)
    path.unlink(missing_ok=True)
    with socket.create_server(str(path), family=socket.AF_UNIX) as server:
        threading.Thread(target=_accept, args=(server, worker), name="accept", daemon=True).start()
        ready(engine.backend.description)
        await stop.wait()
        path.unlink(missing_ok=True)
    while worker.busy and time.monotonic() < give_up:
        await asyncio.sleep(0.02)


def _accept(server: socket.socket, worker: Worker) -> None:
    with suppress(OSError):
        while True:
            threading.Thread(target=worker.serve, args=server.accept()[:1], name="link", daemon=True).start()
