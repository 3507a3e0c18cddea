"""Starts the server's processes, replaces any that die or hang, and stops them in order."""

import logging
import shutil
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from queue import Empty, SimpleQueue

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from cnnreg.addresses import Address
from cnnreg.errors import CnnregError
from cnnreg.service.rpc.activity import Activity, summarise
from cnnreg.service.rpc.connections import bind, raise_file_limit
from cnnreg.service.rpc.control import Stop, Unlink
from cnnreg.service.rpc.memory import private_bytes
from cnnreg.service.rpc.process import FRONTEND, WORKER, Child, Role, open_rendezvous
from cnnreg.service.rpc.settings import CHECK_SECONDS, Settings
from cnnreg.service.rpc.totals import MetricTotals, Samples, added

log = logging.getLogger(__name__)

RESTART_PAUSE_SECONDS = 1.0  # between starts, so that a process which dies at once doesn't spin
SCRAPE_SECONDS = 3.0  # then a child's last known counts are used
STOP_SECONDS = {FRONTEND: 28.0, WORKER: 1.0}  # together within the 30 that Kubernetes gives a pod


def frontends_for(devices: Sequence[str], cores: int) -> int:
    """How many front ends to start. Each takes about 5,000 calls a second, and a GPU three times as many."""
    return max(1, cores // 16 if "cpu" in devices else min(4 * len(devices), cores // 4))


def claim(settings: Settings) -> Settings:
    """Settle each port, and check that it is free. Front ends that share a port can't tell."""
    with ExitStack() as probes:

        def settled(address: Address, option: str) -> Address:
            return address._replace(port=probes.enter_context(bind(address, option)).getsockname()[1])

        return replace(
            settings,
            listen=settled(settings.listen, "--listen"),
            http=settings.http and replace(settings.http, address=settled(settings.http.address, "--http")),
            metrics=settings.metrics and settled(settings.metrics, "--metrics"),
        )


def serve(settings: Settings, announce: Callable[[Settings, list[str]], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. Once ready, `announce` gets the real addresses and the devices."""
    settings = claim(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    raise_file_limit()
    with suppress(KeyboardInterrupt), closing(Supervisor(settings)) as supervisor:
        announce(settings, supervisor.start())
        supervisor.run()


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._rendezvous = settings, [open_rendezvous() for _ in settings.devices]
        self._children: list[Child] = []  # workers first, in the order of their devices
        self._events = SimpleQueue[tuple[Child, str | Exception]]()
        self._started = self._next_check = time.monotonic()
        self._retired: Samples = {}  # what replaced children had counted
        self._lock = threading.Lock()  # so that a scrape sees each child's counts once
        registry = CollectorRegistry()
        self._restarts = Counter("cnnreg_restarts", "Processes replaced", registry=registry)
        memory = Gauge("cnnreg_memory_bytes", "Private memory of front ends and workers", registry=registry)
        memory.set_function(self._memory)
        if settings.metrics:
            registry.register(MetricTotals(self._samples))
            start_http_server(settings.metrics.port, settings.metrics.host, registry)

    def start(self) -> list[str]:
        """Wait until every child is ready, and return the devices' descriptions."""
        devices = zip(self._settings.devices, self._rendezvous, strict=True)
        workers = [Role(WORKER, [inside.fileno()], [device]) for device, (inside, _) in devices]
        frontend = Role(FRONTEND, [outside.fileno() for _, outside in self._rendezvous])
        for role in [*workers, *[frontend] * self._settings.frontends]:
            self._children.append(Child(role, self._settings, self._events, self._activity))
        descriptions: dict[Child, str] = {}
        while len(descriptions) < len(self._children):
            child, event = self._next_event()
            if isinstance(event, Exception):
                raise event
            descriptions[child] = event
        return [descriptions[child] for child in self._with_role(WORKER)]

    def run(self) -> None:
        while True:
            child, event = self._next_event()
            if isinstance(event, Exception) and child in self._children:
                log.error("replacing a process", extra={"child": child.process.pid, "error": str(event)})
                self._replace(child)

    def close(self) -> None:
        """Stop the front ends, and then the workers that they drain into. A second signal ends the wait."""
        try:
            for role, seconds in STOP_SECONDS.items():
                give_up = time.monotonic() + seconds
                for child in self._with_role(role):
                    child.send(Stop())
                for child in self._with_role(role):
                    child.end(give_up - time.monotonic())
        finally:
            for child in self._children:
                child.end()
            shutil.rmtree(self._settings.crash_folder, ignore_errors=True)

    def _with_role(self, main: str) -> list[Child]:
        return [child for child in self._children if child.role.main == main]

    def _next_event(self) -> tuple[Child, str | Exception]:
        while True:
            with suppress(Empty):
                return self._events.get(timeout=max(0, self._next_check - time.monotonic()))
            self._next_check = time.monotonic() + CHECK_SECONDS
            for child in self._children:
                if child.hangs():
                    self._events.put((child, CnnregError("a server process hangs; see --hang-timeout")))

    def _replace(self, child: Child) -> None:
        self._restarts.inc()
        child.process.kill()
        place = self._children.index(child)
        if child.role.main == WORKER:
            for frontend in self._with_role(FRONTEND):
                frontend.send(Unlink(place))
        child.end()
        time.sleep(max(0, child.started + RESTART_PAUSE_SECONDS - time.monotonic()))
        with self._lock:
            self._children[place] = Child(
                child.role, replace(self._settings, restarted=True), self._events, self._activity
            )
            self._retired = added([self._retired, child.samples])

    def _samples(self) -> list[Samples]:
        children, give_up = self._children.copy(), time.monotonic() + SCRAPE_SECONDS
        for child in children:
            child.ping()
        for child in children:
            child.await_pong(give_up - time.monotonic())
        return self._last_samples()

    def _last_samples(self) -> list[Samples]:
        with self._lock:
            return [self._retired, *(child.samples for child in self._children)]

    def _activity(self) -> Activity:
        """Sum the children's counts, which they sent at the last check for hangs."""
        seconds = self._next_check - CHECK_SECONDS - self._started
        return summarise(added(self._last_samples()), seconds, self._memory())

    def _memory(self) -> int:
        return sum(private_bytes(child.process.pid) for child in self._children.copy())
