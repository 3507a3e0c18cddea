"""Scoring on this machine: a process for each device, and as many readers as keep it busy."""

import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue

from cnnreg.errors import CnnregError, UnavailableError
from cnnreg.images.crashes import between_suspects, count_fatal, recording_crashes
from cnnreg.service.batch.ledger import Part
from cnnreg.service.batch.scorer import Scorer, WorkerConfig
from cnnreg.service.batch.units import Unit
from cnnreg.service.inference.backend import DeviceFaultError
from cnnreg.service.inference.batches import ImageBatch, Results
from cnnreg.service.inference.budget import Caller
from cnnreg.service.inference.devices import open_backend, usable_cores, wake_without_preempting
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.link import WORKER_GONE, BlockingLink
from cnnreg.service.requests.messages import Run
from cnnreg.service.requests.responder import Responder

log = logging.getLogger(__name__)

LEAST_READERS, MOST_READERS = 2, 4  # processes for a GPU, which one interpreter can't feed
_CORES_PER_READER = 4  # the rest are left for decoding


def score_here(config: WorkerConfig, units: Iterable[Unit], devices: Sequence[str]) -> Generator[Part]:
    """Score the units on this machine's devices, and yield each part once it is stored."""
    if list(devices) == ["cpu"]:  # reading is too small a part of its work to need a process
        with recording_crashes(config.crash_folder), Engine(open_backend("cpu")) as engine:
            yield from Scorer.beside(engine, config).score(units)
    else:
        yield from _score_with_restarts(config, units, devices)


def _score_with_restarts(
    config: WorkerConfig, units: Iterable[Unit], devices: Sequence[str]
) -> Iterator[Part]:
    """Start the processes again when one fails, unless two attempts in a row have achieved nothing."""
    unfinished: dict[str, Unit] = {}  # of those handed out
    fresh = (unfinished.setdefault(unit.key, unit) for unit in units)
    committed = stalls = 0

    def noted(parts: Iterable[Part]) -> Iterator[Part]:
        nonlocal committed
        for part in parts:
            committed += 1
            if part.last:
                unfinished.pop(part.unit, None)
            elif unit := unfinished.get(part.unit):
                unfinished[part.unit] = replace(unit, done=part.start + part.rows)
            yield part

    def progress() -> int:
        return committed + count_fatal(config.crash_folder)

    while True:
        before, work = progress(), chain(list(unfinished.values()), fresh)
        try:
            with closing(_score_in_processes(config, work, devices)) as parts:
                yield from noted(parts)
            return
        except DeviceFaultError as error:
            stored = config.parts.by_unit()  # a reader may have stored parts that it never reported
            for key, unit in list(unfinished.items()):
                yield from noted(part for part in stored.get(key, []) if part.start >= unit.done)
            stalls = 0 if progress() > before else stalls + 1
            if stalls == 2:
                raise UnavailableError(f"{error}, and a restart scored nothing more") from error
            log.warning("%s; starting again from the ledger", error)


def _score_in_processes(
    config: WorkerConfig, units: Iterable[Unit], devices: Sequence[str]
) -> Generator[Part]:
    """One attempt. The death of any process is raised as a `DeviceFaultError`."""
    context = multiprocessing.get_context("spawn")  # CUDA doesn't survive a fork
    cores = max(1, usable_cores() // len(devices))
    each = 1 if "cpu" in devices else min(MOST_READERS, max(LEAST_READERS, cores // _CORES_PER_READER))
    readers = each * len(devices)
    waiting: Queue[Unit | None] = context.Queue(readers)
    waiting.cancel_join_thread()
    processes, reporting = list[BaseProcess](), dict[Connection, tuple[str, BaseProcess]]()

    def start(name: str, work: Callable[..., Iterable[Part]], *arguments: object) -> None:
        reports, report = context.Pipe(duplex=False)
        with report:
            process = context.Process(target=_run, args=(report, work, config, *arguments))
            process.start()
        processes.append(process)
        reporting[reports] = name, process

    def collect() -> Iterator[Part]:
        """Yield the parts reported. A device is heard before its readers, so its own error is raised."""
        ready = wait(reporting, timeout=0.02)
        for pipe in [pipe for pipe in reporting if pipe in ready]:
            try:
                message = pipe.recv()
            except EOFError, OSError:
                raise _death(*reporting[pipe]) from None
            if isinstance(message, UnavailableError) and str(message) == WORKER_GONE:
                raise DeviceFaultError("a device's worker died")  # its reader noticed first
            if isinstance(message, CnnregError):
                raise message
            if message is None:
                del reporting[pipe]
            else:
                yield message

    try:
        for device in devices:
            ours, theirs = zip(*(socket.socketpair() for _ in range(each)), strict=True)
            start(f"the worker on {device}", _own_device, device, cores, ours)
            for sock in theirs:
                start(f"a reader for {device}", _read, sock, each, waiting)
            for sock in ours + theirs:
                sock.close()
        for unit in chain(units, [None] * readers):
            while waiting.full() or wait(reporting, timeout=0):
                yield from collect()
            waiting.put(unit)
        while reporting:
            yield from collect()
    finally:
        with between_suspects(config.crash_folder):
            for process in processes:
                process.kill()
        for process in processes:
            process.join()


def _death(name: str, process: BaseProcess) -> DeviceFaultError:
    process.join(timeout=5)
    code = process.exitcode or 0
    return DeviceFaultError(f"{name} died ({signal.strsignal(-code) if code < 0 else f'exit code {code}'})")


def _run(report: Connection, work: Callable[..., Iterable[Part]], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    wake_without_preempting()
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        for part in work(*arguments):
            report.send(part)
        report.send(None)
    except CnnregError as error:
        report.send(error)
    os._exit(0)


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _own_device(config: WorkerConfig, device: str, cores: int, links: Sequence[socket.socket]) -> list[Part]:
    """Run the readers' batches until they have all gone."""
    loaded = config.load(Engine(open_backend(device, cores)))

    def serve(sock: socket.socket) -> None:
        responder, caller = Responder(loaded.engine), Caller()
        for number, request in responder.requests(sock):
            with responder.replying_with_errors(number):
                assert isinstance(request, Run)
                responder.run(number, request, partial(request.operation.reducer, loaded.models), caller)

    threads = [threading.Thread(target=serve, args=[sock], name="link") for sock in links]
    with recording_crashes(config.crash_folder):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    return []


def _read(
    config: WorkerConfig, sock: socket.socket, sharers: int, units: Queue[Unit | None]
) -> Iterator[Part]:
    link, operation = BlockingLink(sock), config.operation

    def submit(images: ImageBatch, deliver: Callable[[Results], None]) -> Callable[[], None]:
        def replied(reply: Results | CnnregError) -> None:
            if isinstance(reply, CnnregError):
                reply = Results.failed(dict.fromkeys(range(len(images.data)), reply), last=True)
            deliver(reply)

        return partial(link.cancel, link.ask(Run(link.arena.pack(images), operation), replied))

    return Scorer(config, submit, link.hello.capacity.window // sharers).score(iter(units.get, None))
