"""Iterators that work ahead of their consumer, in order and in bounded memory."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress


class DaemonPool[Item, Result]:
    """Threads that call `work`. Unlike `ThreadPoolExecutor`'s, one that is retrying doesn't delay Ctrl-C."""

    def __init__(self, work: Callable[[Item], Result], threads: int) -> None:
        self._work, self._most, self._started = work, threads, 0
        self._calls: queue.SimpleQueue[tuple[Item, Future[Result]] | None] = queue.SimpleQueue()

    def submit(self, item: Item) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((item, future))
        if self._started < self._most:
            self._started += 1
            threading.Thread(target=self._serve, name="read-ahead", daemon=True).start()
        return future

    def close(self) -> None:
        """Let the threads end after the calls that were submitted, without waiting for them."""
        for _ in range(self._started):
            self._calls.put(None)

    def _serve(self) -> None:
        for item, future in iter(self._calls.get, None):
            try:
                future.set_result(self._work(item))
            except BaseException as error:
                future.set_exception(error)
            del item, future  # or an idle thread would hold on to its last result


def ahead[Item, Result](
    work: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int,
    share: Callable[[Item], float] = lambda _: 0,
) -> Iterator[Result]:
    """Map in order, with up to `threads` calls under way. None starts once their items' shares reach 1."""
    with closing(DaemonPool(work, threads)) as pool:
        pending, shares = deque[Future[Result]](), deque[float]()
        for item in items:
            pending.append(pool.submit(item))
            shares.append(share(item))
            while len(pending) == threads or sum(shares) >= 1:
                shares.popleft()
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_background[Item](items: Generator[Item], most: int, places: Callable[[Item], int]) -> Generator[Item]:
    """Yield the same items, or exception, from a thread that stays up to `most` places ahead."""
    made: queue.Queue[tuple[Item, ...] | BaseException | None] = queue.Queue(most)
    unwanted = threading.Event()

    def make() -> None:
        try:
            with closing(items):
                for item in items:
                    for place in range(max(1, places(item))):
                        made.put(() if place else (item,))
                        if unwanted.is_set():
                            return
            made.put(None)
        except BaseException as error:
            made.put(error)

    thread = threading.Thread(target=make, name="read-ahead", daemon=True)
    thread.start()
    try:
        while (message := made.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield from message
    finally:
        unwanted.set()
        with suppress(queue.Empty):
            made.get_nowait()  # room for the item that the thread may be holding
        thread.join(timeout=2)
