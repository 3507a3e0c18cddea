"""The one executor: it decodes images, and runs the views that their programs ask for."""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

from cnnreg.errors import CnnregError, ConflictError
from cnnreg.images import Header
from cnnreg.registry import Version
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.inference.backend import (
    Backend,
    Decoder,
    Floats,
    Lane,
    Network,
    Order,
    OutOfMemoryError,
    Pixels,
    Source,
)
from cnnreg.service.inference.batcher import CLOSED, Batcher, Turn
from cnnreg.service.inference.views import View

log = logging.getLogger(__name__)

Result = TypeVar("Result")
# Gives the checked local path of one of a version's files, as `Registry.file` does.
Files = Callable[[Version, str], Path]


class Run(NamedTuple):
    """One view through one network."""

    model: str
    lane: Lane
    view: View
    outputs: tuple[str, ...]


# Yields the runs that it needs next, is sent each one's outputs, and returns its result.
Program = Generator[Sequence[Run], Sequence[Sequence[Floats]], Result]


class Observer:
    """Hears what the engine does. This one ignores it."""

    def batch(self, stage: str, model: str, size: int, waited: float, took: float) -> None:
        """A batch passed the stage `decode` or `network`. `model` and `waited` are its first item's."""


class Task(Generic[Result]):
    """One image on its way through a program. Cancelling `future` drops the work that remains."""

    def __init__(self, image: Header | Pixels, program: Program[Result]) -> None:
        self.future: Future[Result] = Future()
        self.program = program
        # Later runs may use only the canvases of these, as a CPU keeps nothing else.
        self.runs = next(program)
        self.order = Order(image, {run.view.canvas for run in self.runs})
        self.pixels = _pixels_held(self.order)
        self.turn = Turn()
        self.queued = 0.0
        self._outputs: dict[int, Sequence[Floats]] = {}
        self._lock = threading.Lock()

    @property
    def abandoned(self) -> bool:
        return self.future.done()

    def fail(self, error: CnnregError) -> None:
        with suppress(InvalidStateError):
            self.future.set_exception(error)

    def accept(self, place: int, outputs: Sequence[Floats]) -> bool:
        """Take one run's outputs. True when they were the last, and the program has asked for more."""
        with self._lock:
            self._outputs[place] = outputs
            if len(self._outputs) < len(self.runs):
                return False
        ordered = [self._outputs.pop(place) for place in range(len(self.runs))]
        try:
            self.runs = self.program.send(ordered)
        except StopIteration as end:
            with suppress(InvalidStateError):
                self.future.set_result(end.value)
        except CnnregError as error:
            self.fail(error)
        return not self.abandoned


@dataclass(slots=True)
class _Slot:
    task: Task[Any]
    source: Source  # here and not on the task, so that pixels go with an image's last view
    place: int
    run: Run

    @property
    def abandoned(self) -> bool:
        return self.task.abandoned


class Engine:
    """Decoding and the networks have their own threads and queues, so the two overlap."""

    def __init__(self, backend: Backend, observer: Observer | None = None) -> None:
        self.backend = backend
        self._observer = observer or Observer()
        self._networks: WeakValueDictionary[str, Network] = WeakValueDictionary()
        self._pixels = _Budget(backend.pixel_budget)
        self._decoding = Batcher("decode", backend.decode_threads, self._decode)
        self._running = Batcher("network", backend.network_threads, self._run)

    def network(self, version: Version, graph: str, files: Files) -> Network:
        """The loaded graph. It stays loaded for as long as anything refers to it."""
        digest = version.manifest.files[graph].sha256
        network = self._networks.get(digest)
        if network is None:
            imported = version.manifest.details.get("import", {})
            integer = version.manifest.origin.kind == "quantized" or imported.get("integer", False)
            opened = self.backend.open(files(version, graph), fixed_size=graph == CLASSIFIER, integer=integer)
            network = self._networks.setdefault(digest, opened)
        return network

    def submit(self, tasks: Iterable[Task[Any]], caller: "Caller | None" = None) -> None:
        """Start tasks. Those of one caller share one turn."""
        caller = caller or Caller()
        entries = []
        for task in tasks:
            task.turn, task.queued = caller.running, time.perf_counter()
            decoder = self.backend.decoder_for(task.order.image)
            task.pixels = max(task.pixels, decoder.full_size_pixels(task.order))
            entries.append((decoder, None, task.pixels, task))
        self._decoding.put(caller.decoding, entries)

    def close(self) -> None:
        self._pixels.lift()
        dropped = self._decoding.close() + [slot.task for slot in self._running.close()]
        _fail(dropped, ConflictError(CLOSED))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode(self, decoder: Decoder, tasks: list[Task[Any]]) -> None:
        self._pixels.take(sum(task.pixels for task in tasks))
        for task in tasks:
            task.future.add_done_callback(self._pixels.refund(task.pixels))
        try:
            started = time.perf_counter()
            sources = decoder.decode([task.order for task in tasks])
            self._report("decode", tasks[0].runs[0], len(tasks), tasks[0].queued, started)
            for task, source in zip(tasks, sources, strict=True):
                if isinstance(source, CnnregError):
                    task.fail(source)
                else:
                    self._queue_runs(task, source)
        except Exception as error:
            _fail(tasks, error)

    def _queue_runs(self, task: Task[Any], source: Source) -> None:
        task.queued = time.perf_counter()
        entries = [
            (run.lane, (run.view.size, run.outputs), run.view.size.area, _Slot(task, source, place, run))
            for place, run in enumerate(task.runs)
        ]
        # Later stages don't go to the back of their caller's line, as its answers leave in order.
        turn, task.turn = task.turn, Turn()
        self._running.put(turn, entries)

    def _run(self, lane: Lane, slots: list[_Slot]) -> None:
        first, started = slots[0], time.perf_counter()
        try:
            outputs = lane.run([(slot.source, slot.run.view) for slot in slots], first.run.outputs)
            self._report("network", first.run, len(slots), first.task.queued, started)
            for slot, rows in zip(slots, zip(*outputs, strict=True), strict=True):
                if slot.task.accept(slot.place, rows):
                    self._queue_runs(slot.task, slot.source)
        except Exception as error:
            if isinstance(error, OutOfMemoryError) and (half := len(slots) // 2):
                self._run(lane, slots[:half])
                self._run(lane, slots[half:])
            else:
                _fail([slot.task for slot in slots], error)

    def _report(self, stage: str, first: Run, size: int, queued: float, started: float) -> None:
        self._observer.batch(stage, first.model, size, started - queued, time.perf_counter() - started)


class Caller:
    """Whoever submits tasks: a gRPC call, or a stream of images."""

    def __init__(self) -> None:
        self.decoding, self.running = Turn(), Turn()


class _Budget:
    """A semaphore that counts pixels, serves in order, and lets a giant through alone."""

    def __init__(self, limit: float) -> None:
        self._limit, self._held = limit, 0
        self._line, self._freed = threading.Lock(), threading.Condition(threading.Lock())

    def take(self, amount: int) -> None:
        with self._line, self._freed:
            self._freed.wait_for(lambda: not self._held or self._held + amount <= self._limit)
            self._held += amount

    def refund(self, amount: int) -> Callable[[object], None]:
        def give_back(_: object) -> None:
            with self._freed:
                self._held -= amount
                self._freed.notify()

        return give_back

    def lift(self) -> None:
        with self._freed:
            self._limit = float("inf")
            self._freed.notify()


def _pixels_held(order: Order) -> int:
    image, canvases = order
    decoded = image.decoded_pixels(order.largest_scale) if isinstance(image, Header) else 0
    return decoded + sum(canvas.area for canvas in canvases)


def _fail(tasks: Iterable[Task[Any]], error: Exception) -> None:
    if not isinstance(error, CnnregError):
        log.error("a batch failed", exc_info=error)
        error = CnnregError(f"the engine failed: {error}")
    for task in tasks:
        task.fail(error)
