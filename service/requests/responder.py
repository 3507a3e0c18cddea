"""The device's side of a link."""

import logging
import pickle
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

from cnnreg.errors import CnnregError
from cnnreg.service.inference.backend import DeviceFaultError
from cnnreg.service.inference.batches import ImageBatch, Results
from cnnreg.service.inference.budget import Caller
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.jobs import Job, Reducer
from cnnreg.service.requests import arena
from cnnreg.service.requests.messages import Cancel, Hello, Request, Run

log = logging.getLogger(__name__)

INTERNAL = "an internal error; the server's log has the details"


class Responder:
    """Reads one process's requests, and sends replies from a thread of its own, so that none blocks."""

    def __init__(self, engine: Engine, on_fault: Callable[[DeviceFaultError], None] = lambda _: None) -> None:
        self._engine, self._on_fault = engine, on_fault
        self._jobs: dict[int, Job] = {}
        self._replies = SimpleQueue[tuple[int, object] | None]()
        self.unanswered: set[int] = set()

    def requests(self, sock: socket.socket) -> Iterator[tuple[int, Request]]:
        """Until the other side goes, which cancels its work."""
        _, descriptors, *_ = socket.recv_fds(sock, 1, 1)
        if not descriptors:
            return
        self._memory, connection = arena.attach(*descriptors), Connection(sock.detach())
        self.reply(0, Hello(self._engine.backend.capacity))
        threading.Thread(target=self._send, args=[connection], name="replies", daemon=True).start()
        with suppress(EOFError, OSError):
            while True:
                number, message = connection.recv()
                if not isinstance(message, Cancel):
                    self.unanswered.add(number)
                    yield number, message
                elif job := self._jobs.get(number):
                    job.cancel(message.rows)
                job = None  # or an idle link would keep its model loaded
        for job in list(self._jobs.values()):
            job.cancel()
        self._replies.put(None)

    def reply(self, number: int, reply: object) -> None:
        self._replies.put((number, reply))

    @property
    def queued_images(self) -> int:
        return sum(job.left for job in self._jobs.copy().values())

    def run(
        self,
        number: int,
        request: Run,
        reducer: Callable[[ImageBatch], Reducer],
        caller: Caller,
        on_answers: Callable[[ImageBatch, Results], None] | None = None,
    ) -> None:
        """Submit the images. `on_answers` sees their results first, while they are still in the arena."""
        images = request.images.unpack(self._memory)

        def deliver(results: Results) -> None:
            try:
                if on_answers and len(results.rows):
                    on_answers(images, results)
            except Exception:  # which must cost no caller its answer
                log.exception("answers went uncounted")
            self.reply(number, results)

        job = self._engine.submit(images, reducer(images), caller, deliver)
        self._jobs[number] = job
        if not job.left:  # its last reply may have gone already
            self._jobs.pop(number, None)

    @contextmanager
    def replying_with_errors(self, number: int) -> Iterator[None]:
        try:
            yield
        except CnnregError as error:
            self.reply(number, error)
        except Exception:
            log.exception("a call failed")
            self.reply(number, CnnregError(INTERNAL))

    def _send(self, connection: Connection) -> None:
        for number, reply in iter(self._replies.get, None):
            with suppress(OSError):
                connection.send_bytes(pickle.dumps((number, reply), pickle.HIGHEST_PROTOCOL))
            if not isinstance(reply, Results) or reply.last:
                self._jobs.pop(number, None)
                self.unanswered.discard(number)
            for error in reply.errors.values() if isinstance(reply, Results) else [reply]:
                if isinstance(error, DeviceFaultError):
                    self._on_fault(error)
                    break
            reply = error = None  # a traceback would keep its model loaded
        self.unanswered.clear()
