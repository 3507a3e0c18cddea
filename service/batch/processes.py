"""Scoring on this machine, with one process for each device."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain
from multiprocessing.connection import Connection, wait
from multiprocessing.queues import Queue

from cnnreg.errors import CnnregError, UnavailableError
from cnnreg.service.batch.ledger import Part
from cnnreg.service.batch.scorer import Assignment, Scorer
from cnnreg.service.batch.units import Unit
from cnnreg.service.inference.devices import usable_cores


def score_here(assignment: Assignment, units: Iterable[Unit], devices: Sequence[str]) -> Generator[Part]:
    if len(devices) > 1:
        yield from _score_in_processes(assignment, units, devices)
    else:
        with closing(Scorer(assignment, devices[0])) as scorer:
            yield from scorer.score(units)


def _score_in_processes(
    assignment: Assignment, units: Iterable[Unit], devices: Sequence[str]
) -> Iterator[Part]:
    context = multiprocessing.get_context("spawn")  # CUDA doesn't survive a fork
    waiting: Queue[Unit | None] = context.Queue(len(devices))
    waiting.cancel_join_thread()
    cores = max(1, usable_cores() // len(devices))
    workers, reporting = [], dict[Connection, str]()

    def collect() -> Iterator[Part]:
        ready = wait(reporting, timeout=0.02)
        for pipe in [pipe for pipe in reporting if pipe in ready]:
            try:
                message = pipe.recv()
            except EOFError:
                raise UnavailableError(f"the worker on {reporting[pipe]} died") from None
            if isinstance(message, CnnregError):
                raise message
            if message is None:
                del reporting[pipe]
            else:
                yield message

    try:
        for device in devices:
            reports, report = context.Pipe(duplex=False)
            worker = context.Process(target=_work, args=(assignment, device, cores, waiting, report))
            worker.start()
            report.close()
            workers.append(worker)
            reporting[reports] = device
        for unit in chain(units, [None] * len(devices)):
            while waiting.full() or wait(reporting, timeout=0):
                yield from collect()
            waiting.put(unit)
        while reporting:
            yield from collect()
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def _work(
    assignment: Assignment, device: str, cores: int, units: "Queue[Unit | None]", report: Connection
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        for part in Scorer(assignment, device, cores).score(iter(units.get, None)):
            report.send(part)
        report.send(None)
    except CnnregError as error:
        report.send(error)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
