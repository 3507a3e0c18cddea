"""What passes between the supervisor and a child, and the child's end of that line."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from cnnreg.service.rpc.activity import Activity
from cnnreg.service.rpc.totals import Samples, sample


class Ping(NamedTuple):
    """Answered with a `Pong` from the child's event loop, which shows that it runs."""

    metrics: bool


class Unlink(NamedTuple):
    """Tells a front end to drop a killed worker. One that is stuck in a driver never closes its sockets."""

    worker: int


class Stop(NamedTuple):
    """To a child: finish what is under way, and exit."""


class Pong(NamedTuple):
    samples: Samples


class Started(NamedTuple):
    """The child is ready. One that fails sends its exception."""

    description: str


class Loading(NamedTuple):
    """How many versions a worker is loading."""

    versions: int


class GetActivity(NamedTuple):
    """From a front end. Answered with an `Activity`."""


class SupervisorLine:
    """A child's connection to the supervisor. `stop` is set when the supervisor says so, or has gone."""

    def __init__(self, connection: Connection) -> None:
        self.stop = asyncio.Event()
        self.on_unlink: Callable[[int], None] = lambda _: None
        self._connection, self._lock, self._loads = connection, threading.RLock(), 0
        self._activity: asyncio.Future[Activity] | None = None  # that has been asked for
        asyncio.get_running_loop().add_reader(connection.fileno(), self._read)

    def send(self, message: Pong | Started | Loading | GetActivity | Exception) -> None:
        with self._lock, suppress(OSError):
            self._connection.send(message)

    async def activity(self) -> Activity:
        """Ask the supervisor for the whole server's counts. Callers that ask meanwhile share its answer."""
        if not self._activity:
            self._activity = asyncio.Future()
            self.send(GetActivity())
        return await asyncio.shield(self._activity)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Warn the supervisor that pings may have to wait."""
        self._count_loads(1)
        try:
            yield
        finally:
            self._count_loads(-1)

    def _count_loads(self, change: int) -> None:
        with self._lock:
            self._loads += change
            self.send(Loading(self._loads))

    def _read(self) -> None:
        try:
            message = self._connection.recv()
        except EOFError, OSError:
            asyncio.get_running_loop().remove_reader(self._connection.fileno())
            message = Stop()
        match message:
            case Ping(metrics):
                self.send(Pong(sample() if metrics else {}))
            case Unlink(worker):
                self.on_unlink(worker)
            case Activity() if self._activity:
                self._activity.set_result(message)
                self._activity = None
            case Stop():
                self.stop.set()
