"""Where a supervised process starts. It runs until its line to the supervisor closes, for any reason."""

import asyncio
import ctypes
import gc
import os
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import uvloop

from cnnreg.errors import CnnregError
from cnnreg.service.rpc.logs import start_logging

TRIM_SECONDS = 10


async def _keep_trimming_the_heap() -> None:
    """glibc holds on to what is freed in the middle of its heap: unloaded models, and large images."""
    while trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        await asyncio.sleep(TRIM_SECONDS)
        await asyncio.to_thread(trim, 0)


async def _run(role: str, line: Connection) -> None:
    settings, arguments = line.recv()
    start_logging(settings.log_level)
    loop, stop = asyncio.get_running_loop(), asyncio.Event()

    def hung_up() -> None:
        loop.remove_reader(line.fileno())
        stop.set()

    def report(news: object) -> None:
        with suppress(OSError):
            line.send(news)

    loop.add_reader(line.fileno(), hung_up)
    loop.add_signal_handler(signal.SIGTERM, stop.set)
    trimming = asyncio.create_task(_keep_trimming_the_heap())
    main = resolve_name(role)
    gc.freeze()  # or every full collection would stall all calls to walk through the imported modules
    try:
        await main(settings, *arguments, stop=stop, ready=report)
    except (CnnregError, OSError) as error:
        report(error)
    trimming.cancel()
    await asyncio.sleep(0)  # lets the last answers out
    os._exit(0)  # without waiting for a thread that is loading a model or stuck on the database


if __name__ == "__main__":
    uvloop.run(_run(sys.argv[1], Connection(int(sys.argv[2]))))
