"""The server's process for one device."""

import asyncio
import logging
import socket
import threading
import time
from contextlib import suppress

from prometheus_client import REGISTRY

from cnnreg.errors import CnnregError
from cnnreg.images.crashes import recording_crashes
from cnnreg.service.inference.backend import DeviceFaultError
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.metrics import DECODER_FALLBACKS, EngineMetrics
from cnnreg.service.requests.pool import ModelPool
from cnnreg.service.requests.worker import Worker
from cnnreg.service.rpc.control import Started, SupervisorLine
from cnnreg.service.rpc.settings import Settings
from cnnreg.service.rpc.watchdog import until_stuck

log = logging.getLogger(__name__)

_FAULT_GRACE_SECONDS = 0.2


async def run_worker(settings: Settings, line: SupervisorLine, device: str, rendezvous: int) -> None:
    """Load the named models, serve the front ends until told to stop, and then finish their calls."""
    loop, give_up = asyncio.get_running_loop(), float("inf")

    def restart(error: DeviceFaultError) -> None:
        nonlocal give_up
        log.error("restarting after a device fault", extra={"error": str(error)})
        give_up = min(give_up, time.monotonic() + _FAULT_GRACE_SECONDS)
        loop.call_soon_threadsafe(line.stop.set)

    async def watch() -> None:
        by_pillow = [decoder for decoder in engine.backend.decoders if not decoder.full_size]
        await until_stuck(settings.hang_seconds, lambda target: device == "cpu" or target in by_pillow)
        line.send(CnnregError(f"a batch on {device} is stuck"))

    cores = max(1, settings.cores // len(settings.devices))
    observer = EngineMetrics()
    engine = Engine(open_backend(device, cores, on_fallback=DECODER_FALLBACKS.inc), observer)
    pool = ModelPool(settings.registry, engine, settings.memory_budget, settings.references, line.loading)
    watchdog = asyncio.create_task(watch())
    for reference in settings.references:
        try:
            await asyncio.to_thread(pool.pin, reference)
        except CnnregError as error:
            if not settings.restarted:
                raise
            log.error("can't load; serving the others", extra={"reference": reference, "error": str(error)})

    worker = Worker(device, engine, observer, pool, restart)
    REGISTRY.register(worker.traffic)
    with recording_crashes(settings.crash_folder):
        threading.Thread(target=_accept, args=(rendezvous, worker, line), name="accept", daemon=True).start()
        line.send(Started(engine.backend.description))
        await line.stop.wait()
    watchdog.cancel()
    while worker.busy and time.monotonic() < give_up:
        await asyncio.sleep(0.02)


def _accept(descriptor: int, worker: Worker, line: SupervisorLine) -> None:
    """Serve each front end that sends its socket, on a thread of its own."""
    with suppress(OSError), socket.socket(fileno=descriptor) as rendezvous:
        while not line.stop.is_set():
            for link in socket.recv_fds(rendezvous, 1, 1)[1]:
                sock = socket.socket(fileno=link)
                threading.Thread(target=worker.serve, args=[sock], name="link", daemon=True).start()
