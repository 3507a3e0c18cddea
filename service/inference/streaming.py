"""Any program over any number of images."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future

from cnnreg.errors import CnnregError, ConflictError, OverloadedError, UnavailableError
from cnnreg.images import Header, probe
from cnnreg.service.inference.engine import Caller, Engine, Result, Task

READ_AHEAD_BYTES = 256 * 2**20


def stream(
    engine: Engine, images: Iterable[bytes | CnnregError], make_task: Callable[[Header], Task[Result]]
) -> Iterator[Result | CnnregError]:
    """Each encoded image's result or error, in order. Errors among the images keep their place.

    It reads ahead just far enough to keep the device busy. A fault of the device is raised.
    """
    caller, pending, held = Caller(), deque[tuple[Future[Result] | CnnregError, int]](), 0

    def start(image: bytes) -> Future[Result] | CnnregError:
        try:
            task = make_task(probe(image))
        except CnnregError as error:
            return error
        engine.submit([task], caller)
        return task.future

    def first_is_done() -> bool:
        started, _ = pending[0]
        return isinstance(started, CnnregError) or started.done()

    try:
        for image in images:
            pending.append((image, 0) if isinstance(image, CnnregError) else (start(image), len(image)))
            held += pending[-1][1]
            while pending and (
                len(pending) >= engine.backend.window or held > READ_AHEAD_BYTES or first_is_done()
            ):
                held -= pending[0][1]
                yield _outcome(pending.popleft()[0])
        while pending:
            yield _outcome(pending.popleft()[0])
    finally:
        for started, _ in pending:
            if isinstance(started, Future):
                started.cancel()


def _outcome(started: Future[Result] | CnnregError) -> Result | CnnregError:
    if isinstance(started, CnnregError):
        return started
    try:
        return started.result()
    except (UnavailableError, OverloadedError, ConflictError):
        raise
    except CnnregError as error:
        return error
