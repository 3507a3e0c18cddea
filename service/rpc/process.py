"""The supervisor's handle on one child process."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from cnnreg.errors import CnnregError
from cnnreg.service.rpc.activity import Activity
from cnnreg.service.rpc.control import GetActivity, Loading, Ping, Pong, Started, Stop, Unlink
from cnnreg.service.rpc.settings import CHECK_SECONDS, LONGEST_WORK_SECONDS, Settings
from cnnreg.service.rpc.totals import Samples

# Named, not imported: the supervisor stays small, and each child imports only what it needs.
WORKER = "cnnreg.service.rpc.worker:run_worker"
FRONTEND = "cnnreg.service.rpc.frontend:run_frontend"
_MAX_UNANSWERED = 16  # pings; so that they never fill the line to a child that hangs
_KILL_SECONDS = 1.0  # to wait for a killed process to go


def open_rendezvous() -> tuple[socket.socket, socket.socket]:
    """Make a worker's end and its front ends'. A front end links up by sending a socket through.

    It is like a listening socket, but needs no name in a folder, and only processes that inherit it get in.
    """
    return socket.socketpair(type=socket.SOCK_DGRAM)


class Role(NamedTuple):
    main: str
    descriptors: Sequence[int]  # that it inherits; see `open_rendezvous`
    arguments: Sequence[object] = ()


class Child:
    """A supervised process. `events` gets its description when it is ready, and an exception if it stops."""

    def __init__(
        self,
        role: Role,
        settings: Settings,
        events: SimpleQueue[tuple[Child, str | Exception]],
        activity: Callable[[], Activity] | None = None,  # only front ends ask for it
    ) -> None:
        self.role, self.ready, self.started = role, False, time.monotonic()
        self.samples: Samples = {}
        self._settings, self._events, self._activity = settings, events, activity
        self._asked = self._answered = self._loading = 0
        self._silent = self._idle = 0.0  # seconds without an answer; and without work on a load either
        self._cpu_ticks = 0
        self._changed = threading.Condition()
        # With a heap for every thread, glibc would keep the largest image that each has ever decoded.
        environment = {"MALLOC_ARENA_MAX": str(settings.cores), "GRPC_VERBOSITY": "ERROR", **os.environ}
        environment.pop("PROMETHEUS_MULTIPROC_DIR", None)
        self._line, theirs = Pipe()
        with theirs:
            # In a group of its own, so that Ctrl-C reaches only the supervisor, which keeps the order.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "cnnreg.service.rpc.child", role.main, str(theirs.fileno())],
                pass_fds=[theirs.fileno(), *role.descriptors],
                env=environment,
                process_group=0,
            )
        with suppress(OSError):  # the listener reports it
            self._line.send((settings, (*role.arguments, *role.descriptors)))
        threading.Thread(target=self._listen, name="child", daemon=True).start()

    def send(self, message: Ping | Unlink | Activity | Stop) -> None:
        with self._changed, suppress(OSError):
            self._line.send(message)

    def ping(self) -> None:
        with self._changed:
            if self._asked - self._answered < _MAX_UNANSWERED:
                self._asked += 1
                self.send(Ping(metrics=bool(self._settings.metrics or self._settings.http)))

    def await_pong(self, seconds: float) -> None:
        with self._changed:
            asked = self._asked
            self._changed.wait_for(lambda: self._answered >= asked or not self.ready, seconds)

    def hangs(self) -> bool:
        """Ping it, and say whether it has been silent for too long.

        Call this every `CHECK_SECONDS`. It counts calls, so a pause of the whole machine is no hang.
        """
        with self._changed:
            self._silent += CHECK_SECONDS
            # ONNX Runtime holds the interpreter lock while it opens a graph.
            busy = (self._loading or not self.ready) and self._has_computed()
            self._idle = 0 if busy else self._idle + CHECK_SECONDS
            self.ping()
            return self._idle > self._settings.hang_seconds or self._silent > LONGEST_WORK_SECONDS

    def end(self, seconds: float = 0) -> None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may never go
            self.process.wait(_KILL_SECONDS)

    def _has_computed(self) -> bool:
        """Whether it has used the CPU since the last call. Where the system doesn't say, it may have."""
        try:
            fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        except OSError:
            return True
        before, self._cpu_ticks = self._cpu_ticks, int(fields[11]) + int(fields[12])
        return self._cpu_ticks > before

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                if isinstance(message := self._line.recv(), GetActivity):
                    assert self._activity
                    self.send(self._activity())
                else:
                    self._received(message)
        with self._changed:
            self.ready = False
            self._line.close()
            self._changed.notify_all()
        self._events.put(
            (self, CnnregError(f"a server process stopped with exit code {self.process.wait()}"))
        )

    def _received(self, message: Pong | Started | Loading | Exception) -> None:
        with self._changed:
            self._silent = self._idle = 0
            match message:
                case Pong(samples):
                    self.samples, self._answered = samples, self._answered + 1
                    self._changed.notify_all()
                case Loading(versions):
                    self._loading = versions
                case Started(description):
                    self.ready = True
                    self._events.put((self, description))
                case Exception():
                    self._events.put((self, message))
