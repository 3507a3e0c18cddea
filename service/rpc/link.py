"""Calls from a front end to a worker: pickles over a Unix socket in a folder private to this user."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

from cnnreg.errors import CnnregError, UnavailableError

log = logging.getLogger(__name__)

_LENGTH_BYTES = 4
_WORKER_GONE = "the worker stopped and is being replaced; try again"


class _Line(asyncio.BufferedProtocol):
    """Messages, each after its length. asyncio's streams would copy a photo three times more."""

    _received: Callable[..., None]  # takes what the other side's `_send` was given
    _unfilled: memoryview
    _when_full: Callable[[], None]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._expect(_LENGTH_BYTES, self._length_came)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unfilled

    def buffer_updated(self, nbytes: int) -> None:
        self._unfilled = self._unfilled[nbytes:]
        if not self._unfilled:
            self._when_full()

    def eof_received(self) -> None:
        self._transport.abort()  # closing would wait until the other side has read everything

    def _expect(self, count: int, then: Callable[[bytearray], None]) -> None:
        buffer = bytearray(count)
        self._unfilled, self._when_full = memoryview(buffer), partial(then, buffer)

    def _length_came(self, length: bytearray) -> None:
        self._expect(int.from_bytes(length), self._body_came)

    def _body_came(self, body: bytearray) -> None:
        self._expect(_LENGTH_BYTES, self._length_came)
        self._received(*pickle.loads(body))

    def _send(self, *message: object) -> None:
        """Arrays in the message must not change afterwards. Admission bounds what waits to be sent."""
        if not self._transport.is_closing():
            parts: list[memoryview] = []  # writing to a file, pickle doesn't copy large bytes and arrays
            file = SimpleNamespace(write=lambda part: parts.append(pickle.PickleBuffer(part).raw()))
            pickle.dump(message, file, pickle.HIGHEST_PROTOCOL)
            self._transport.writelines([sum(map(len, parts)).to_bytes(_LENGTH_BYTES), *parts])


class Link(_Line):
    """The front end's side."""

    def __init__(self) -> None:
        self.pending: dict[int, asyncio.Future[Any]] = {}
        self.lost = asyncio.Event()  # set when the worker has gone, and its calls have failed
        self._numbers = itertools.count()

    @classmethod
    async def connect(cls, socket: Path) -> "Link":
        """Wait until the worker listens, which it does once it is warm."""
        while True:
            with suppress(OSError):
                _, link = await asyncio.get_running_loop().create_unix_connection(cls, str(socket))
                return link
            await asyncio.sleep(0.02)

    @property
    def unsent_bytes(self) -> int:
        """A stalled worker leaves even abandoned requests here."""
        return 0 if self._transport.is_closing() else self._transport.get_write_buffer_size()

    async def call(self, function: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        """Await `function(worker, *arguments)` in the worker. Cancelling this cancels that."""
        if self.lost.is_set():
            raise UnavailableError(_WORKER_GONE)
        number = next(self._numbers)
        answer = self.pending[number] = asyncio.get_running_loop().create_future()
        try:
            self._send(number, function, arguments)
            return await answer
        except asyncio.CancelledError:
            self._send(number, None, ())
            raise
        finally:
            del self.pending[number]

    def connection_lost(self, exc: Exception | None) -> None:
        for number in self.pending:
            self._received(number, UnavailableError(_WORKER_GONE))
        self.lost.set()

    def _received(self, number: int, outcome: Any) -> None:
        if (answer := self.pending.get(number)) and not answer.done():
            (answer.set_exception if isinstance(outcome, CnnregError) else answer.set_result)(outcome)


class Listener:
    """The worker's side."""

    def __init__(self, worker: object) -> None:
        self.worker = worker
        self.calls: dict[tuple[_Line, int], asyncio.Task[None]] = {}

    async def listen(self, socket: Path) -> asyncio.Server:
        socket.unlink(missing_ok=True)
        return await asyncio.get_running_loop().create_unix_server(partial(_Caller, self), socket)


class _Caller(_Line):
    """One front end, as the worker sees it."""

    def __init__(self, listener: Listener) -> None:
        self._worker, self._calls = listener.worker, listener.calls

    def connection_lost(self, exc: Exception | None) -> None:
        for (caller, _), call in self._calls.items():
            if caller is self:
                call.cancel()

    def _received(self, number: int, function: Any, arguments: Any) -> None:
        if function:
            call = self._calls[self, number] = asyncio.create_task(self._answer(number, function, arguments))
            call.add_done_callback(lambda _: self._calls.pop((self, number)))
        elif (self, number) in self._calls:
            self._calls[self, number].cancel()

    async def _answer(self, number: int, function: Any, arguments: Any) -> None:
        try:
            self._send(number, await function(self._worker, *arguments))
        except CnnregError as error:
            self._send(number, error)
        except Exception:
            log.exception("a call failed")
            self._send(number, CnnregError("an internal error; the server's log has the details"))
