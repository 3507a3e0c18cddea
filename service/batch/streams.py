"""Iterators that work ahead of their consumer, in order and in bounded memory."""

import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing, suppress
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def in_thread(work: Callable[[Item], Result], item: Item) -> Future[Result]:
    """Start one call. Unlike a pool's thread, one that is still retrying doesn't hold up Ctrl-C."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work(item))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="read-ahead", daemon=True).start()
    return future


def ahead(work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Like `map`, with up to `threads` calls under way."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        pending.append(in_thread(work, item))
        if len(pending) == threads:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def in_background(items: Generator[Item], most: int) -> Generator[Item]:
    """The same items, and the same exception, made by a thread that stays up to `most` ahead."""
    made: queue.Queue[tuple[Item] | BaseException | None] = queue.Queue(most)
    unwanted = threading.Event()

    def make() -> None:
        try:
            with closing(items):
                for item in items:
                    made.put((item,))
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
            yield message[0]
    finally:
        unwanted.set()
        with suppress(queue.Empty):
            made.get_nowait()  # room for the item that the thread may be holding
        thread.join(timeout=2)
