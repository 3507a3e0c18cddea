"""Calls from a front end to a worker: pickles over a Unix socket in a folder private to this user."""

import asyncio
import itertools
import logging
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cnnreg.errors import CnnregError, UnavailableError

log = logging.getLogger(__name__)

_BUFFER_BYTES = 2**22
_LENGTH_BYTES = 4


class Link:
    """The front end's side."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self.pending: dict[int, asyncio.Future[Any]] = {}

    @classmethod
    async def connect(cls, socket: Path) -> "Link":
        """Wait until the worker listens, which it does once it is warm."""
        while True:
            with suppress(OSError):
                return cls(*await asyncio.open_unix_connection(socket, limit=_BUFFER_BYTES))
            await asyncio.sleep(0.02)

    @property
    def unsent_bytes(self) -> int:
        """A stalled worker leaves even abandoned requests here."""
        return 0 if self._writer.is_closing() else self._writer.transport.get_write_buffer_size()

    async def call(self, function: Callable[..., Awaitable[Any]], *arguments: object) -> Any:
        """Await `function(worker, *arguments)` in the worker. Cancelling this cancels that."""
        number = next(self._numbers)
        answer = self.pending[number] = asyncio.get_running_loop().create_future()
        try:
            _send(self._writer, (number, function, arguments))
            return await answer
        except asyncio.CancelledError:
            _send(self._writer, (number, None, ()))
            raise
        finally:
            del self.pending[number]

    async def receive_answers(self) -> None:
        """Returns when the worker has gone, having failed its calls."""
        while message := await _receive(self._reader):
            number, outcome = message
            self._settle(number, outcome)
        self._writer.close()
        for number in self.pending:
            self._settle(number, UnavailableError("the worker stopped and is being replaced; try again"))

    def _settle(self, number: int, outcome: object) -> None:
        if (answer := self.pending.get(number)) and not answer.done():
            (answer.set_exception if isinstance(outcome, CnnregError) else answer.set_result)(outcome)  # type: ignore[arg-type]


class Listener:
    """The worker's side."""

    def __init__(self, worker: object) -> None:
        self._worker = worker
        self.calls: dict[tuple[asyncio.StreamWriter, int], asyncio.Task[None]] = {}

    async def listen(self, socket: Path) -> asyncio.Server:
        socket.unlink(missing_ok=True)
        return await asyncio.start_unix_server(self._serve, socket, limit=_BUFFER_BYTES)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while message := await _receive(reader):
            self._dispatch(writer, *message)
            del message  # or an idle link would hold on to its last request
        for (caller, _), call in self.calls.items():
            if caller is writer:
                call.cancel()
        writer.close()

    def _dispatch(self, writer: asyncio.StreamWriter, number: int, function: Any, arguments: Any) -> None:
        if function:
            call = self.calls[writer, number] = asyncio.create_task(
                self._answer(writer, number, function, arguments)
            )
            call.add_done_callback(lambda _: self.calls.pop((writer, number)))
        elif (writer, number) in self.calls:
            self.calls[writer, number].cancel()

    async def _answer(self, writer: asyncio.StreamWriter, number: int, function: Any, arguments: Any) -> None:
        try:
            _send(writer, (number, await function(self._worker, *arguments)))
        except CnnregError as error:
            _send(writer, (number, error))
        except Exception:
            log.exception("a call failed")
            _send(writer, (number, CnnregError("an internal error; the server's log has the details")))


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    # No need to drain: admission bounds what is in flight.
    if not writer.is_closing():
        body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        writer.writelines([len(body).to_bytes(_LENGTH_BYTES), body])


async def _receive(reader: asyncio.StreamReader) -> Any:
    try:
        length = int.from_bytes(await reader.readexactly(_LENGTH_BYTES))
        return pickle.loads(await reader.readexactly(length))
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
