"""Scoring on this machine: a process for each device, and as many readers as keep it busy."""

import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue

from cnnreg.errors import CnnregError, UnavailableError
from cnnreg.service.batch.ledger import Part
from cnnreg.service.batch.scorer import Assignment, Scorer
from cnnreg.service.batch.units import Unit
from cnnreg.service.inference.batches import ImageBatch, Results
from cnnreg.service.inference.budget import Caller
from cnnreg.service.inference.devices import open_backend, usable_cores
from cnnreg.service.inference.engine import Engine
from cnnreg.service.requests.link import BlockingLink
from cnnreg.service.requests.messages import Run
from cnnreg.service.requests.responder import Responder

LEAST_READERS, MOST_READERS = 2, 4  # for a GPU
_CORES_PER_READER = 4


def score_here(assignment: Assignment, units: Iterable[Unit], devices: Sequence[str]) -> Generator[Part]:
    if list(devices) == ["cpu"]:  # reading is too small a part of its work to need a process
        with Engine(open_backend("cpu")) as engine:
            yield from Scorer.beside(engine, assignment).score(units)
    else:
        yield from _score_in_processes(assignment, units, devices)


def _score_in_processes(
    assignment: Assignment, units: Iterable[Unit], devices: Sequence[str]
) -> Iterator[Part]:
    context = multiprocessing.get_context("spawn")  # CUDA doesn't survive a fork
    cores = max(1, usable_cores() // len(devices))
    each = 1 if "cpu" in devices else min(MOST_READERS, max(LEAST_READERS, cores // _CORES_PER_READER))
    readers = each * len(devices)
    waiting: Queue[Unit | None] = context.Queue(readers)
    waiting.cancel_join_thread()
    processes, reporting = list[BaseProcess](), dict[Connection, str]()

    def start(name: str, work: Callable[..., Iterable[Part]], *arguments: object) -> None:
        reports, report = context.Pipe(duplex=False)
        with report:
            process = context.Process(target=_run, args=(report, work, assignment, *arguments))
            process.start()
        processes.append(process)
        reporting[reports] = name

    def collect() -> Iterator[Part]:
        """A device comes before its readers, so that its own error is the one that is raised."""
        ready = wait(reporting, timeout=0.02)
        for pipe in [pipe for pipe in reporting if pipe in ready]:
            try:
                message = pipe.recv()
            except EOFError:
                raise UnavailableError(f"{reporting[pipe]} died") from None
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
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _run(report: Connection, work: Callable[..., Iterable[Part]], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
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


def _own_device(
    assignment: Assignment, device: str, cores: int, links: Sequence[socket.socket]
) -> list[Part]:
    """Run the readers' batches until they have all gone."""
    loaded = assignment.load(Engine(open_backend(device, cores)))

    def serve(sock: socket.socket) -> None:
        responder, caller = Responder(loaded.engine), Caller()
        for number, request in responder.requests(sock):
            with responder.replying_with_errors(number):
                assert isinstance(request, Run)
                responder.run(number, request, partial(request.operation.reducer, loaded.models), caller)

    threads = [threading.Thread(target=serve, args=[sock], name="link") for sock in links]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return []


def _read(
    assignment: Assignment, sock: socket.socket, sharers: int, units: Queue[Unit | None]
) -> Iterator[Part]:
    link, operation = BlockingLink(sock), assignment.operation

    def submit(images: ImageBatch, deliver: Callable[[Results], None]) -> Callable[[], None]:
        def replied(reply: Results | CnnregError) -> None:
            if isinstance(reply, CnnregError):
                reply = Results.failed(dict.fromkeys(range(len(images.data)), reply), last=True)
            deliver(reply)

        return partial(link.cancel, link.ask(Run(link.arena.pack(images), operation), replied))

    return Scorer(assignment, submit, link.hello.capacity.window // sharers).score(iter(units.get, None))
