"""The engine: one for each device. Every step takes and gives arrays for a whole batch.

1. `submit` sorts a batch's images among the back end's decoders, and queues them.
2. A decode thread takes images of any callers, in turn and within the pixel budget, and decodes them.
   Each job's reducer then gives its images' first views, which are queued by graph and size.
3. A network thread takes views of any callers, in turn, and has the back end cut and run them.
4. Each job's reducer adds up the outputs. Images that are undecided go back to 3, and the rest are delivered.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, cast
from weakref import WeakValueDictionary

import numpy as np

from cnnreg.errors import CnnregError, ConflictError
from cnnreg.registry import Version
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.inference.backend import (
    Backend,
    Decoder,
    DeviceFaultError,
    GraphFile,
    LoadedGraph,
    Sources,
)
from cnnreg.service.inference.batcher import CLOSED, Batcher, BatchTarget, Turn, Work
from cnnreg.service.inference.batches import DECODED, KIND, TENSOR, Array, ImageBatch, Results
from cnnreg.service.inference.budget import Caller, PixelBudget
from cnnreg.service.inference.jobs import Job, Reducer, ViewSet, explained
from cnnreg.service.inference.views import AS_STORED, DEFERRED, HEIGHT, IMAGE, WIDTH, Ints

# Gives the checked local path of one of a version's files, as `Registry.file` does.
Files = Callable[[Version, str], Path]

# The columns of a decode table, after IMAGE: the pixels that an image holds while it decodes, and afterwards.
_PEAK, _KEPT = 1, 2
# A JPEG is reduced until its sides are under four times its largest canvas's.
_DECODED_PER_CANVAS_PIXEL = 16


class Observer:
    """Hears what the engine does. This one ignores it."""

    def batch(self, stage: str, model: str, size: int, waited: float, took: float) -> None:
        """A batch passed the stage `decode` or `network`. `model` and `waited` are its first item's."""


class _JobWork(Work):
    """The rows of a table whose first column names an image of a job."""

    key = 0  # the reducer's

    def __init__(
        self, job: Job, model: str, table: Ints, target: BatchTarget, kind: Any, cost: float
    ) -> None:
        super().__init__(target, kind, len(table), cost / job.caller.calls)
        self.job, self.model, self.table, self.queued = job, model, table, time.perf_counter()

    @property
    def abandoned(self) -> bool:
        return not self.job.left

    @property
    def together(self) -> int:
        return min(self.job.caller.calls, self.count - self.taken)


class _DecodeWork(_JobWork):
    def __init__(self, job: Job, table: Ints, decoder: Decoder) -> None:
        canvases, cost = job.reducer.canvases.shape[1:], int(table[:, _PEAK].sum()) / len(table)
        super().__init__(job, job.reducer.model, table, decoder, canvases, cost)

    def reserve(self, count: int) -> int:
        table = self.table[self.taken : self.taken + count]
        return self.job.charges.reserve(table[:, IMAGE], table[:, _PEAK])


class _NetworkWork(_JobWork):
    def __init__(self, job: Job, views: ViewSet) -> None:
        area = int(views.table[0, HEIGHT] * views.table[0, WIDTH])
        super().__init__(job, views.model, views.table, views.runner, views.outputs, area)
        self.key, self.views = views.key, views


class _Part(NamedTuple):
    """One job's share of a batch."""

    work: _JobWork
    table: Ints
    sources: Sources | None


class Engine:
    """Decoding and the networks have their own threads and queues, so the two overlap."""

    def __init__(self, backend: Backend, observer: Observer | None = None) -> None:
        self.backend = backend
        self._observer = observer or Observer()
        self._networks: WeakValueDictionary[str, LoadedGraph] = WeakValueDictionary()
        self._decoding = Batcher[_JobWork]("decode", backend.decode_threads, self._step)
        self._running = Batcher[_JobWork]("network", backend.network_threads, self._step)
        self._budget = PixelBudget(backend.capacity.pixels, self._decoding.wake)

    def network(self, version: Version, graph: str, files: Files) -> LoadedGraph:
        """The loaded graph. It stays loaded for as long as anything refers to it."""
        digest = version.manifest.files[graph].sha256
        if (network := self._networks.get(digest)) is None:
            network = self._networks.setdefault(digest, self.backend.open(graph_file(version, graph, files)))
        return network

    def submit(
        self, images: ImageBatch, reducer: Reducer, caller: Caller, deliver: Callable[[Results], None]
    ) -> Job:
        """Start a batch. All the batches of one caller share one turn."""
        job = Job(images, reducer, caller, deliver, self._budget)
        if reducer.refused:
            _fail(job, reducer.refused)
        if images.headers[0, KIND] == TENSOR:  # there is nothing to decode
            rows = np.arange(len(images.data))
            self._queue(job, job.decoded(rows, np.fromiter(images.data, object)), caller.running)
        else:
            self._decoding.put(caller.decoding, list(self._sort_by_decoder(job)))
        return job

    def run(self, images: ImageBatch, reducer: Reducer) -> dict[str, Array]:
        """Wait for a batch, and return its columns in order. Any image's error is raised."""
        arrivals, parts = SimpleQueue[Results](), list[Results]()
        job = self.submit(images, reducer, Caller(), arrivals.put)
        try:
            while not (parts and parts[-1].last):
                parts.append(arrivals.get())
                for error in parts[-1].errors.values():
                    raise error
        finally:
            job.cancel()
        parts = [part for part in parts if part.columns]
        order = np.concatenate([part.rows for part in parts]).argsort()
        return {name: _joined([part.columns[name] for part in parts])[order] for name in parts[0].columns}

    def close(self) -> None:
        for job in {work.job for batcher in (self._decoding, self._running) for work in batcher.close()}:
            _fail(job, dict.fromkeys(range(len(job.images.data)), ConflictError(CLOSED)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _sort_by_decoder(self, job: Job) -> Iterator[_DecodeWork]:
        images, areas, canvases = job.images, job.images.areas, job.reducer.canvases[..., :2].prod(axis=2)
        flags = int(np.bitwise_or.reduce(job.reducer.canvases[0, :, 2]))
        reduced = np.minimum(_DECODED_PER_CANVAS_PIXEL * canvases.max(axis=1), areas)
        reduced = areas if flags & AS_STORED else reduced
        kept = canvases.sum(axis=1)
        peak, left = np.maximum(reduced, images.headers[:, DECODED]) + kept, np.ones(len(areas), bool)
        kept = peak if flags & DEFERRED else kept
        for decoder in self.backend.decoders:
            (rows,) = (left & decoder.accepts(images, peak)).nonzero()
            if len(rows):
                pixels = (areas[rows],) * 2 if decoder.full_size else (peak[rows], kept[rows])
                yield _DecodeWork(job, np.array([rows, *pixels]).T, decoder)
                left[rows] = False
                if not left.any():
                    return

    def _queue(self, job: Job, view_sets: Sequence[ViewSet], turn: Turn) -> None:
        if view_sets:
            self._running.put(turn, [_NetworkWork(job, views) for views in view_sets])

    def _step(self, batch: dict[_JobWork, slice]) -> None:
        first, started = next(iter(batch)), time.perf_counter()
        stage, run = ("decode", self._decode) if isinstance(first, _DecodeWork) else ("network", self._run)
        begun = [_Part(work, *work.job.begin(table)) for work, table in _shares(batch)]
        try:
            if parts := [part for part in begun if len(part.table)]:
                run(parts)
                size, waited = sum(len(part.table) for part in parts), started - first.queued
                self._observer.batch(stage, first.model, size, waited, time.perf_counter() - started)
        finally:
            for part in begun:
                part.work.job.end()

    def _decode(self, parts: list[_Part]) -> None:
        decoder = cast(Decoder, parts[0].work.target)

        def decode(parts: list[_Part]) -> tuple[Sources, dict[int, CnnregError]]:
            taken = [(work.job, table[:, IMAGE]) for work, table, _ in parts]
            images = ImageBatch.join([job.images.take(rows) for job, rows in taken])
            return decoder.decode(images, np.concatenate([job.reducer.canvases[rows] for job, rows in taken]))

        def keep(part: _Part, span: slice, decoded: tuple[Sources, dict[int, CnnregError]]) -> None:
            job, rows, (sources, errors) = part.work.job, part.table[:, IMAGE], decoded
            if own := [place for place in errors if span.start <= place < span.stop]:
                job.fail({int(rows[place - span.start]): errors[place] for place in own})
            if not decoder.full_size:
                job.charges.reduce(rows, part.table[:, _KEPT])
            self._queue(job, job.decoded(rows, sources[span]), job.caller.running)

        _attempt(parts, decode, keep)

    def _run(self, parts: list[_Part]) -> None:
        first = cast(_NetworkWork, parts[0].work).views

        def run(parts: list[_Part]) -> Sequence[Array]:
            _, tables, sources = zip(*parts, strict=True)
            return first.runner.run(_joined(sources), _joined(tables), first.outputs)

        def reduce(part: _Part, span: slice, outputs: Sequence[Array]) -> None:
            job, key = part.work.job, part.work.key
            # Later stages don't go to the back of their caller's line, as its answers leave in order.
            self._queue(job, job.ran(key, part.table, [output[span] for output in outputs]), Turn())

        _attempt(parts, run, reduce)


def graph_file(version: Version, graph: str, files: Files) -> GraphFile:
    manifest = version.manifest
    integer = manifest.origin.kind == "quantized" or manifest.details.get("import", {}).get("integer", False)
    side = max(manifest.preprocessing.crop_size)
    return GraphFile(files(version, graph), manifest.files[graph].sha256, side, graph == CLASSIFIER, integer)


def _shares(batch: dict[_JobWork, slice]) -> Iterator[tuple[_JobWork, Ints]]:
    """Give one table for each job and key, in the order of its images.

    Each part of a batch costs about as much as a whole one, and pieces would stay apart at every stage.
    """
    shares: dict[tuple[Job, int], tuple[_JobWork, list[Ints]]] = {}
    for work, span in batch.items():
        shares.setdefault((work.job, work.key), (work, []))[1].append(work.table[span])
    for work, tables in shares.values():
        table = _joined(tables)
        yield work, table[table[:, IMAGE].argsort(kind="stable")] if len(tables) > 1 else table


def _attempt[Output](
    parts: list[_Part], run: Callable[[list[_Part]], Output], use: Callable[[_Part, slice, Output], None]
) -> None:
    """Run a batch, and `use` each part's span of the output.

    A batch that fails is halved: it may be too large, and one image's trouble must fail that image alone.
    """
    ends = list(accumulate(len(part.table) for part in parts))
    try:
        output = run(parts)
    except Exception as error:
        if ends[-1] == 1 or isinstance(error, DeviceFaultError):
            _fail_parts(parts, error)
            return
    else:
        for part, end in zip(parts, ends, strict=True):
            try:
                use(part, slice(end - len(part.table), end), output)
            except Exception as error:
                _fail_parts([part], error)
        return
    if len(parts) == 1:
        (work, table, sources), middle = parts[0], ends[0] // 2
        spans = slice(middle), slice(middle, None)
        parts = [_Part(work, table[span], None if sources is None else sources[span]) for span in spans]
    _attempt(parts[: len(parts) // 2], run, use)
    _attempt(parts[len(parts) // 2 :], run, use)


def _joined(arrays: Sequence[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _fail_parts(parts: Sequence[_Part], cause: Exception) -> None:
    error = explained(cause)
    for work, table, _ in parts:
        work.job.fail(dict.fromkeys(table[:, IMAGE].tolist(), error))


def _fail(job: Job, errors: dict[int, CnnregError]) -> None:
    """Outside a step."""
    job.fail(errors)
    job.cancel([])
