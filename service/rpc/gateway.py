"""What every gRPC service in a front end shares: the way to the workers, and the handling of a call."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import grpc

from cnnreg.errors import CnnregError, OverloadedError, UnavailableError, UsageError
from cnnreg.limits import MAX_REQUEST_BYTES, MAX_REQUEST_IMAGES
from cnnreg.service.rpc import metrics
from cnnreg.service.rpc.admission import FULL, Refusals
from cnnreg.service.rpc.link import Link
from cnnreg.service.rpc.worker import Worker

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]
Arguments = ParamSpec("Arguments")
Request = TypeVar("Request")
Answer = TypeVar("Answer")

MAX_QUEUED_BYTES = 8 * MAX_REQUEST_BYTES
STREAM_DEPTH = 6
REQUEST_ID = "x-request-id"


class Gateway:
    def __init__(self) -> None:
        self.draining = False
        self.requests = 0
        self.refusals = Refusals()
        self._links: list[Link] = []
        self._bytes = 0

    @property
    def ready(self) -> bool:
        return bool(self._links) and not self.draining

    async def keep_linked(self, socket: Path, changed: Callable[[], Awaitable[None]]) -> None:
        """Stay connected to the worker at `socket`, and to each one that replaces it."""
        while True:
            link = await Link.connect(socket)
            self._links.append(link)
            await changed()
            await link.lost.wait()
            self._links.remove(link)
            await changed()

    def ask(
        self, function: Callable[Concatenate[Worker, Arguments], Awaitable[Answer]], size: int = 0
    ) -> Callable[Arguments, Coroutine[Any, Any, Answer]]:
        """`function` as it runs in the least busy worker, on arguments of `size` bytes."""

        async def call(*arguments: Any, **_: Any) -> Answer:
            if not self.ready:
                raise UnavailableError(
                    f"the server is {'stopping' if self.draining else 'restarting'}; try again"
                )
            link = min(self._links, key=lambda link: len(link.pending))
            if max(self._bytes, link.unsent_bytes) + size > MAX_QUEUED_BYTES:
                raise OverloadedError(FULL.format("too many bytes are queued"))
            self._bytes, self.requests = self._bytes + size, self.requests + 1
            try:
                return await link.call(function, *arguments)  # type: ignore[no-any-return]
            finally:
                self._bytes, self.requests = self._bytes - size, self.requests - 1

        return call


def check_image_count(count: int) -> None:
    if not 1 <= count <= MAX_REQUEST_IMAGES:
        raise UsageError(f"a request takes 1 to {MAX_REQUEST_IMAGES} images, not {count}")


@asynccontextmanager
async def reported(context: Context, method: str) -> AsyncIterator[None]:
    """Give a call its request id, count and log it, and turn its error into a gRPC status."""
    sent_id = dict(context.invocation_metadata() or ()).get(REQUEST_ID)
    request_id = str(sent_id)[:128] if sent_id else secrets.token_hex(8)
    context.set_trailing_metadata(((REQUEST_ID, request_id),))
    started, status, message = time.perf_counter(), "CANCELLED", ""
    try:
        yield
        status = "OK"
    except CnnregError as error:
        status, message = error.status, str(error)[:2000]  # it travels in a header
    except Exception:
        log.exception("a call failed", extra={"request_id": request_id})
        status, message = "INTERNAL", "an internal error; the server's log has the details"
    finally:
        seconds = time.perf_counter() - started
        metrics.CALLS.labels(method, status).inc()
        metrics.CALL_SECONDS.labels(method).observe(seconds)
        # Under overload, a line for each refusal would only add to the load.
        level = logging.DEBUG if status in ("OK", "CANCELLED", "RESOURCE_EXHAUSTED") else logging.INFO
        details = {"request_id": request_id, "method": method, "status": status, "error": message or None}
        log.log(level, "call", extra={**details, "seconds": round(seconds, 4)})
    if status != "OK":
        await context.abort(grpc.StatusCode[status], message)


async def in_order(
    requests: AsyncIterator[Request], answer: Callable[[Request], Coroutine[Any, Any, Answer]]
) -> AsyncGenerator[Answer, None]:
    """Answer a stream's requests a few at a time, each as soon as those before it are answered."""
    started = asyncio.Queue[asyncio.Task[Answer] | None]()
    room = asyncio.Semaphore(STREAM_DEPTH)

    async def read() -> None:
        try:
            async for request in requests:
                await room.acquire()
                started.put_nowait(asyncio.create_task(answer(request)))
        finally:
            started.put_nowait(None)

    reader = asyncio.create_task(read())
    try:
        while task := await started.get():
            yield await task
            room.release()
        await reader
    finally:
        _abandon([reader, *(started.get_nowait() for _ in range(started.qsize()))])


def _abandon(tasks: Sequence[asyncio.Task[Any] | None]) -> None:
    for task in filter(None, tasks):
        if not task.cancel() and not task.cancelled():
            task.exception()  # or asyncio logs it as never retrieved
