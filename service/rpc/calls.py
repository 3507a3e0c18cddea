"""What both gRPC services do with a call: report it, and answer a stream in order."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

import grpc

from cnnreg.errors import ERROR_KIND_KEY, CnnregError
from cnnreg.service.requests.reporting import REQUEST_ID, CallReport

Context = grpc.aio.ServicerContext[Any, Any]

STREAM_DEPTH = 6


class Reported:
    """Gives a call its request id, counts and logs it, and turns its error into a gRPC status."""

    def __init__(self, context: Context, method: str) -> None:
        sent_id = dict(context.invocation_metadata() or ()).get(REQUEST_ID)
        self._context, self._report = context, CallReport(method, sent_id)

    async def __aenter__(self) -> None:
        self._context.set_trailing_metadata(((REQUEST_ID, self._report.id),))

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        status, message = self._report.end(error)
        if isinstance(error, Exception):
            kind = error.kind if isinstance(error, CnnregError) else ""
            trailers = ((REQUEST_ID, self._report.id), (ERROR_KIND_KEY, kind))
            await self._context.abort(grpc.StatusCode[status], message, trailers)


async def in_order[Request, Answer](
    requests: AsyncIterator[Request], answer: Callable[[Request], Coroutine[Any, Any, Answer]]
) -> AsyncGenerator[Answer]:
    """Answer a stream's requests a few at a time, each as soon as those before it are answered."""
    started = asyncio.Queue[asyncio.Task[Answer] | None]()
    room = asyncio.Semaphore(STREAM_DEPTH)

    async def read() -> None:
        try:
            async for request in requests:
                await room.acquire()
                started.put_nowait(asyncio.create_task(answer(request)))
                del request  # or an idle stream would keep it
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
