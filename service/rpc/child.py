"""Where a supervised process starts. It runs until the supervisor stops it, or has gone."""

import asyncio
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection
from pkgutil import resolve_name

import uvloop

from cnnreg.errors import CnnregError
from cnnreg.service.inference.devices import wake_without_preempting
from cnnreg.service.rpc.control import SupervisorLine
from cnnreg.service.rpc.logs import start_logging
from cnnreg.service.rpc.memory import trim_heap
from cnnreg.service.rpc.process import FRONTEND

TRIM_SECONDS = 10


async def _keep_trimming_the_heap() -> None:
    while True:
        await asyncio.sleep(TRIM_SECONDS)
        await asyncio.to_thread(trim_heap)


async def _run(role: str, connection: Connection) -> None:
    settings, arguments = connection.recv()
    start_logging(settings.log_level)
    if role == FRONTEND or set(settings.devices) == {"cpu"}:  # a GPU's worker must keep it fed
        wake_without_preempting()
    # systemd signals every process at once, but workers must outlast the front ends' drain.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: None)
    line, trimming = SupervisorLine(connection), asyncio.create_task(_keep_trimming_the_heap())
    main = resolve_name(role)
    gc.freeze()  # or every full collection would stall all calls to walk through the imported modules
    try:
        await main(settings, line, *arguments)
    except (CnnregError, OSError) as error:
        line.send(error)
    trimming.cancel()
    await asyncio.sleep(0)  # lets the last answers out
    os._exit(0)  # without waiting for a thread that is loading a model or stuck on the database


if __name__ == "__main__":
    uvloop.run(_run(sys.argv[1], Connection(int(sys.argv[2]))))
