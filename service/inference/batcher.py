"""Gathers work of one kind into batches, across callers, and shares the threads fairly."""

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from cnnreg.errors import ConflictError

CLOSED = "the engine is closed; read its answers before leaving the `with` block"
_LARGE_SHARE = 128  # the least, in a batch of half as many or more


class BatchTarget(Protocol):
    """Somewhere that batches run."""

    depth: int  # how many batches it takes at once

    def batch_size(self, waiting: int, running: Sequence[int], together: int = 1) -> int:
        """How many of the waiting items to take now, beside running batches of these sizes.

        Zero holds them back, which is allowed only while a batch is running. The first `together` were
        grouped to be one thread's work, so spreading them over more would gain nothing.
        """


@dataclass(eq=False)
class RunningBatch:
    thread: int
    target: BatchTarget


RUNNING: set[RunningBatch] = set()  # in the whole process, for a watchdog


class Work:
    """Consecutive items of one caller. Only work of one target and kind shares a batch."""

    def __init__(self, target: BatchTarget, kind: Hashable, count: int, cost: float) -> None:
        self.target, self.kind, self.count = target, kind, count
        self.cost = cost  # of each item, in its caller's turn
        self.taken = 0

    @property
    def abandoned(self) -> bool:
        return False

    @property
    def together(self) -> int:
        """How many of the next items should stay in one batch."""
        return 1

    def reserve(self, count: int) -> int:
        """Reserve what the next `count` items need, or as many as can start. After zero, call `wake`."""
        return count


class Turn:
    """One caller's place in the queue."""

    last_finish = 0.0


class _Queue[WorkT: Work]:
    def __init__(self) -> None:
        self.heap: list[tuple[float, int, WorkT]] = []  # by when each one's next item would finish
        self.waiting = 0


class Batcher[WorkT: Work]:
    """Self-clocked fair queueing: a caller's items line up in order, and callers take turns.

    No timer waits for a batch to fill. A free thread takes what is there, so batches grow with the load.
    `run` gets a batch as a slice of the items of each piece of work.
    """

    def __init__(self, name: str, threads: int, run: Callable[[dict[WorkT, slice]], None]) -> None:
        self._run = run
        self._queues: dict[tuple[BatchTarget, Hashable], _Queue[WorkT]] = {}
        self._running: dict[BatchTarget, list[int]] = {}
        self._clock = 0.0
        self._arrivals = itertools.count()
        # Entered as a plain lock: Ctrl-C can land inside a condition's `__enter__` and leave it held.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._closed = self._blocked = False
        self._threads = [threading.Thread(target=self._work, name=name, daemon=True) for _ in range(threads)]
        for thread in self._threads:
            thread.start()

    def put(self, turn: Turn, works: Iterable[WorkT]) -> None:
        with self._lock:
            if self._closed:
                raise ConflictError(CLOSED)
            for work in works:
                start = max(self._clock, turn.last_finish)
                turn.last_finish = start + work.count * work.cost
                queue = self._queues.setdefault((work.target, work.kind), _Queue())
                heapq.heappush(queue.heap, (start + work.cost, next(self._arrivals), work))
                queue.waiting += work.count
            # One of our own threads is about to look anyway, and a second would fight it for the interpreter.
            if threading.current_thread() not in self._threads:
                self._changed.notify()

    def wake(self) -> None:
        """Try again any work that could reserve nothing."""
        with self._lock:
            if self._blocked:
                self._blocked = False
                self._changed.notify()

    def close(self) -> list[WorkT]:
        """Let running batches end, and hand back the rest."""
        with self._lock:
            self._closed = True
            dropped = [work for queue in self._queues.values() for *_, work in queue.heap]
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
            while not (batch := self._take()):
                if self._closed:
                    return False
                self._changed.wait()
            target, size = next(iter(batch)).target, sum(span.stop - span.start for span in batch.values())
            self._running.setdefault(target, []).append(size)
            if any(len(self._running.get(other, ())) < other.depth for other, _ in self._queues):
                self._changed.notify()
        RUNNING.add(running := RunningBatch(threading.get_ident(), target))
        try:
            self._run(batch)
        finally:
            RUNNING.remove(running)
            with self._lock:
                self._running[target].remove(size)
                if not self._running[target]:
                    del self._running[target]
        return True

    def _take(self) -> dict[WorkT, slice]:
        """A batch from the earliest queue that can start. None overtakes one that its target holds back."""
        held: set[BatchTarget] = set()
        for key, queue in sorted(self._queues.items(), key=lambda each: each[1].heap[0][:2]):
            target, running = key[0], self._running.get(key[0], ())
            free = target not in held and len(running) < target.depth
            if not (free and (size := target.batch_size(queue.waiting, running, queue.heap[0][2].together))):
                held.add(target)
                continue
            batch = self._fill(queue, size)
            if not queue.heap:
                del self._queues[key]
            if batch:
                return batch
        return {}

    def _fill(self, queue: _Queue[WorkT], size: int) -> dict[WorkT, slice]:
        """Take items in turn, but a share at a time: each piece of a batch costs as much as many items."""
        heap, batch, blocked = queue.heap, dict[WorkT, slice](), []
        share = max(size // len(heap), min(size, _LARGE_SHARE) * (size >= _LARGE_SHARE // 2))
        while heap and size:
            finish, arrival, work = entry = heapq.heappop(heap)
            left = work.count - work.taken
            if work.abandoned:
                queue.waiting -= left
                continue
            in_turn = int((heap[0][0] - finish) / work.cost) + 1 if heap else size
            if not (count := work.reserve(min(size, left, max(share, in_turn)))):
                blocked.append(entry)
                continue
            batch[work] = slice(batch[work].start if work in batch else work.taken, work.taken + count)
            work.taken, queue.waiting, size = work.taken + count, queue.waiting - count, size - count
            self._clock = max(self._clock, finish + (count - 1) * work.cost)
            if count < left:
                heapq.heappush(heap, (finish + count * work.cost, arrival, work))
        for entry in blocked:
            self._blocked = True
            heapq.heappush(heap, entry)
        return batch
