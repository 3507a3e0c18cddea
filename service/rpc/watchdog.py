"""Finds an engine thread that is stuck, in a worker that otherwise runs."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from cnnreg.service.inference.batcher import RUNNING, BatchTarget, RunningBatch
from cnnreg.service.rpc.settings import CHECK_SECONDS, LONGEST_WORK_SECONDS


@dataclass
class _Progress:
    cpu_seconds: float = 0
    age: float = 0
    idle: float = 0


async def until_stuck(limit: float, on_cpu: Callable[[BatchTarget], bool]) -> None:
    """Return once a batch has made no progress for `limit` seconds.

    On a CPU, using the processor is progress. On a GPU only ending is, as CUDA spins while it waits.
    """
    watched: dict[RunningBatch, _Progress] = {}
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        watched = {batch: watched.get(batch, _Progress()) for batch in RUNNING.copy()}
        for batch, progress in watched.items():
            before, progress.cpu_seconds = progress.cpu_seconds, _cpu_seconds(batch.thread)
            working = on_cpu(batch.target) and progress.cpu_seconds > before
            progress.idle = 0 if working else progress.idle + CHECK_SECONDS
            progress.age += CHECK_SECONDS
            if progress.idle > limit or progress.age > LONGEST_WORK_SECONDS:
                return


def _cpu_seconds(thread: int) -> float:
    if hasattr(time, "pthread_getcpuclockid"):
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return time.process_time()
