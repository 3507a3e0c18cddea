"""The feeding side of a link to a device's process: pickled messages on a Unix socket, images in an arena."""

import asyncio
import itertools
import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, cast

from cnnreg.errors import UnavailableError
from cnnreg.service.inference.batches import Results
from cnnreg.service.requests.arena import Arena, PackedImages
from cnnreg.service.requests.messages import Cancel, Hello, Request, Run

WORKER_GONE = "the worker stopped; try again"
_LENGTH_BYTES = 4  # before each message, as a `Connection` frames them
# The part of an arena that keeps its pages. A reader of `score` fills more of it again and again.
_READER_KEPT_BYTES, _FRONTEND_KEPT_BYTES = 2**28, 2**27

OnReply = Callable[[Any], None]


class Link:
    """Numbers requests, and hands each reply to whoever asked."""

    def __init__(self, sock: socket.socket, kept_bytes: int) -> None:
        self.arena, self.closed = Arena(kept_bytes), False
        self._pending: dict[int, tuple[OnReply, PackedImages | None]] = {}
        self._numbers = itertools.count(1)
        with self.arena.file as file:
            socket.send_fds(sock, [b"\0"], [file.fileno()])

    def ask(self, request: Request, on_reply: OnReply) -> int:
        """Returns the request's number. A `Run`'s images leave the arena with its last reply."""
        number = next(self._numbers)
        self._pending[number] = on_reply, request.images if isinstance(request, Run) else None
        if self.closed:
            self._received(number, UnavailableError(WORKER_GONE))
        self._send(number, request)
        return number

    def cancel(self, number: int, rows: list[int] | None = None) -> None:
        if number in self._pending:
            self._send(number, Cancel(rows))

    def _send(self, number: int, message: Request | Cancel) -> None:
        raise NotImplementedError

    def _received(self, number: int, reply: object) -> None:
        last = not isinstance(reply, Results) or reply.last
        if pending := (self._pending.pop if last else self._pending.get)(number, None):
            on_reply, images = pending
            if last and images:
                self.arena.free(images)
            on_reply(reply)

    def _lost(self) -> None:
        self.closed = True
        for number in list(self._pending):
            self._received(number, UnavailableError(WORKER_GONE))


class BlockingLink(Link):
    """For a process without an event loop. Replies come on a thread."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, _READER_KEPT_BYTES)
        self._connection = Connection(sock.detach())
        try:
            self.hello: Hello = self._connection.recv()[1]
        except EOFError, OSError:
            raise UnavailableError(WORKER_GONE) from None
        threading.Thread(target=self._listen, name="link", daemon=True).start()

    def _send(self, number: int, message: Request | Cancel) -> None:
        with suppress(OSError):  # the listener reports it
            self._connection.send((number, message))

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._received(*self._connection.recv())
        self._lost()


class AsyncLink(Link, asyncio.Protocol):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, _FRONTEND_KEPT_BYTES)
        self.lost = asyncio.Event()  # set when the worker has gone, and its calls have failed
        self.hello: asyncio.Future[Hello | UnavailableError] = asyncio.Future()
        self._pending[0] = self.hello.set_result, None
        self._unread = bytearray()

    @classmethod
    async def connect(cls, rendezvous: socket.socket) -> tuple[AsyncLink, Hello]:
        """Link to the worker at the other end of `rendezvous`. It answers once its models are loaded."""
        while True:
            with suppress(ConnectionError):
                ours, theirs = socket.socketpair()
                with theirs:
                    link = cls(ours)
                    socket.send_fds(rendezvous, [b"\0"], [theirs.fileno()])
                await asyncio.get_running_loop().create_unix_connection(lambda: link, sock=ours)  # noqa: B023
                if isinstance(hello := await link.hello, Hello):
                    return link, hello
            await asyncio.sleep(0.02)

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= (end := _LENGTH_BYTES + int.from_bytes(unread[:_LENGTH_BYTES])):
            message = pickle.loads(unread[_LENGTH_BYTES:end])
            del unread[:end]
            self._received(*message)

    def eof_received(self) -> None:
        self.abort()  # closing would wait until the other side has read everything

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost()
        self.lost.set()

    def _send(self, number: int, message: Request | Cancel) -> None:
        if not self._transport.is_closing():
            body = pickle.dumps((number, message), pickle.HIGHEST_PROTOCOL)
            self._transport.write(len(body).to_bytes(_LENGTH_BYTES) + body)
