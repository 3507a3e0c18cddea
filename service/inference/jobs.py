"""A batch of images on its way through the engine, and the interface that says what to do with it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.service.inference.backend import GraphRunner, Sources
from cnnreg.service.inference.batches import Array, ImageBatch, Mask, Results
from cnnreg.service.inference.budget import Caller, Charges, PixelBudget
from cnnreg.service.inference.views import HEIGHT, IMAGE, WIDTH, Ints, Size

log = logging.getLogger(__name__)

# Each delivery costs as much as dozens of images, so one caller's answers come no more often than this.
DELIVERY_SECONDS = 0.1


class ViewSet(NamedTuple):
    """Views of one size for one graph, in the order of their images."""

    model: str
    runner: GraphRunner
    outputs: tuple[str, ...]
    table: Ints
    key: int = 0  # for the reducer's own use


class Reducer(Protocol):
    """Says which views the images of one batch get, and reduces their outputs. One thread calls at a time."""

    model: str
    # [images, canvases, columns]: the STYLED_CANVAS of each that a view may be cut from; or, if each has
    # only one view, its WINDOW_ON_CANVAS.
    canvases: Ints
    refused: dict[int, CnnregError]  # images that don't suit, by row

    def views(self, rows: Ints) -> Iterator[ViewSet]:
        """The views of these images' next stage: at least one each."""

    def add(self, key: int, views: Ints, outputs: Sequence[Array]) -> None:
        """Take the outputs of views of one size and key, in the order of their images."""

    def undecided(self, rows: Ints) -> Mask:
        """Of images whose stage is over, those that need another."""

    def results(self, rows: Ints) -> Results: ...


def by_size(runners: Mapping[Size, GraphRunner], table: Ints) -> Iterator[tuple[GraphRunner, Ints]]:
    """Each runner that a flat table needs, with its views."""
    if len(runners) == 1:
        yield from ((runner, table) for runner in runners.values())
        return
    keys = table[:, HEIGHT] << 32 | table[:, WIDTH]
    for key in dict.fromkeys(keys.tolist()):
        yield runners[Size(*divmod(key, 2**32))], table[keys == key]


def explained(error: Exception) -> CnnregError:
    """The error for the images concerned. One that nobody expected is logged."""
    if isinstance(error, CnnregError):
        return error
    log.error("an image failed", exc_info=error)
    return CnnregError(f"the engine failed: {str(error) or type(error).__name__}")


class Job:
    """The state of a batch's images, as arrays.

    The engine calls `begin` and `end` around each step that it takes on some of them. `deliver` gets their
    results as they come, and must not block.
    """

    def __init__(
        self,
        images: ImageBatch,
        reducer: Reducer,
        caller: Caller,
        deliver: Callable[[Results], None],
        budget: PixelBudget,
    ) -> None:
        self.images, self.reducer, self.caller, self._deliver = images, reducer, caller, deliver
        self.left = len(images.data)  # images that are not done
        self._done = np.zeros(self.left, bool)
        self.charges = Charges(budget, caller, self._done)
        self._awaited = np.zeros(self.left, np.int64)  # each image's views that are queued or running
        self._sources: Sources | None = None
        self._answered: list[Ints] = []
        self._errors: dict[int, CnnregError] = {}
        self._steps, self._over = 0, False
        self._lock = threading.Lock()
        self._delivered = time.monotonic()

    def begin(self, table: Ints) -> tuple[Ints, Sources | None]:
        """Start a step. Returns the rows of the table whose images are still wanted, and their sources."""
        with self._lock:
            self._steps += 1
            if np.count_nonzero(dropped := self._done[table[:, IMAGE]]):
                table = table[~dropped]
            return table, None if self._sources is None else self._sources[table[:, IMAGE]]

    def decoded(self, rows: Ints, sources: Sources) -> list[ViewSet]:
        """Keep decoded images, and return their first views."""
        with self._lock:
            if self._sources is None:
                self._sources = np.zeros(len(self._done), sources.dtype)
            wanted = ~self._done[rows]
            self._sources[rows[wanted]] = sources[wanted]
            return self._next_views(rows[wanted])

    def ran(self, key: int, views: Ints, outputs: Sequence[Array]) -> list[ViewSet]:
        """Take some views' outputs, and return the next views of the images whose stage they end."""
        with self._lock:
            self.reducer.add(key, views, outputs)
            counts = np.bincount(views[:, IMAGE], minlength=len(self._done))
            self._awaited -= counts
            (rows,) = ((counts > 0) & (self._awaited == 0) & ~self._done).nonzero()
            if not len(rows):
                return []
            undecided = self.reducer.undecided(rows)
            self._answered.append(self._finish(rows[~undecided]))
            return self._next_views(rows[undecided])

    def fail(self, errors: Mapping[int, CnnregError]) -> None:
        with self._lock:
            rows = self._finish(np.fromiter(errors, np.int64))
            self._errors.update((row, errors[row]) for row in rows.tolist())

    def end(self) -> None:
        """End a step, and deliver what it has settled."""
        with self._lock:
            self._steps -= 1
            self._flush()

    def cancel(self, rows: Sequence[int] | None = None) -> None:
        """Drop the work that remains for these images, or for all. The last `Results` still comes."""
        with self._lock:
            self._finish(np.arange(len(self._done)) if rows is None else np.array(rows, np.int64))
            self._flush()

    def _next_views(self, rows: Ints) -> list[ViewSet]:
        view_sets = list(self.reducer.views(rows)) if len(rows) else []
        for each in view_sets:
            self._awaited += np.bincount(each.table[:, IMAGE], minlength=len(self._done))
        return view_sets

    def _finish(self, rows: Ints) -> Ints:
        """Free these images' pixels, and return those that weren't done before."""
        rows = rows[~self._done[rows]]
        if len(rows):
            self._done[rows], self.left = True, self.left - len(rows)
            if self._sources is not None:
                self._sources[rows] = 0
            self.charges.reduce(rows, 0)
        return rows

    def _flush(self) -> None:
        last = not self.left and not self._steps
        due = self.caller.calls > 1 or time.monotonic() > self._delivered + DELIVERY_SECONDS
        if self._over or not (last or self._errors or (due and any(map(len, self._answered)))):
            return
        rows = np.concatenate(self._answered) if self._answered else np.zeros(0, np.int64)
        self._delivered = time.monotonic()
        try:
            results = self.reducer.results(rows) if len(rows) else Results.failed({})
        except Exception as error:
            results = Results.failed(dict.fromkeys(rows.tolist(), explained(error)))
        errors, self._errors, self._answered, self._over = self._errors | results.errors, {}, [], last
        self._deliver(Results(results.rows, results.columns, errors, last))
