"""Gathers work of one kind into batches, across callers, and shares the workers fairly."""

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

from cnnreg.errors import ConflictError

CLOSED = "the engine is closed; read its answers before leaving the `with` block"


class Station(Protocol):
    """Somewhere that batches run."""

    depth: int  # how many batches it takes at once

    def batch_size(self, waiting: int, running: Sequence[int]) -> int:
        """How many of the waiting items to take now, beside running batches of these sizes.

        Zero holds them back, which is allowed only while a batch is running.
        """


class Item(Protocol):
    @property
    def abandoned(self) -> bool: ...


StationT = TypeVar("StationT", bound=Station)
ItemT = TypeVar("ItemT", bound=Item)


class Turn:
    """One caller's place in the queue."""

    last_finish = 0


class Batcher(Generic[StationT, ItemT]):
    """Self-clocked fair queueing: a caller's items line up in order, and callers take turns.

    No timer waits for a batch to fill. A free worker takes what is there, so batches grow with the load.
    """

    def __init__(self, name: str, threads: int, run: Callable[[StationT, list[ItemT]], None]) -> None:
        self._run = run
        self._queues: dict[tuple[StationT, Hashable], list[tuple[int, int, ItemT]]] = {}
        self._running: dict[StationT, list[int]] = {}
        self._clock = 0
        self._arrivals = itertools.count()
        # Entered as a plain lock: Ctrl-C can land inside a condition's `__enter__` and leave it held.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._closed = False
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def put(self, turn: Turn, entries: Iterable[tuple[StationT, Hashable, int, ItemT]]) -> None:
        """Queue (station, kind, cost, item) entries. Only items of one station and kind share a batch."""
        with self._lock:
            if self._closed:
                raise ConflictError(CLOSED)
            finish = max(self._clock, turn.last_finish)
            for station, kind, cost, item in entries:
                finish += cost
                queue = self._queues.setdefault((station, kind), [])
                heapq.heappush(queue, (finish, next(self._arrivals), item))
            turn.last_finish = finish
            self._changed.notify()

    def close(self) -> list[ItemT]:
        """Let running batches end, and hand back the rest."""
        with self._lock:
            self._closed = True
            dropped = [item for queue in self._queues.values() for *_, item in queue]
            self._queues.clear()
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        return dropped

    def _work(self) -> None:
        while self._run_one_batch():
            pass

    def _run_one_batch(self) -> bool:
        with self._lock:
            while not (taken := self._take()):
                if self._closed:
                    return False
                self._changed.wait()
            if self._queues:
                self._changed.notify()
        station, batch = taken
        try:
            self._run(station, batch)
        finally:
            with self._lock:
                self._running[station].remove(len(batch))
                if not self._running[station]:
                    del self._running[station]
        return True

    def _take(self) -> tuple[StationT, list[ItemT]] | None:
        while turn := self._next_up():
            key, size = turn
            station, queue, batch = key[0], self._queues[key], list[ItemT]()
            while queue and len(batch) < size:
                finish, _, item = heapq.heappop(queue)
                if not item.abandoned:
                    self._clock = max(self._clock, finish)
                    batch.append(item)
            if not queue:
                del self._queues[key]
            if batch:
                self._running.setdefault(station, []).append(len(batch))
                return station, batch
        return None

    def _next_up(self) -> tuple[tuple[StationT, Hashable], int] | None:
        """The earliest queue that can start, and how many to take. None overtakes another at its station."""
        passed: set[StationT] = set()
        for key, queue in sorted(self._queues.items(), key=lambda each: each[1][0][:2]):
            station, running = key[0], self._running.get(key[0], ())
            free = station not in passed and len(running) < station.depth
            if free and (size := station.batch_size(len(queue), running)):
                return key, size
            passed.add(station)
        return None
