"""Starts the server's processes, replaces any that die, and stops them in order."""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.connection import Pipe, wait
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, multiprocess, start_http_server

from cnnreg.addresses import Address
from cnnreg.errors import CnnregError, UnavailableError
from cnnreg.service.rpc.settings import Settings

log = logging.getLogger(__name__)

# Named, not imported: the supervisor stays small, and each child imports only what it needs.
WORKER = "cnnreg.service.rpc.worker:run_worker"
FRONTEND = "cnnreg.service.rpc.frontend:run_frontend"
RESTART_PAUSE_SECONDS = 1.0
STOP_SECONDS = {FRONTEND: 28.0, WORKER: 1.0}


class Child:
    def __init__(
        self, role: str, settings: Settings, arguments: Sequence[object], environment: dict[str, str]
    ):
        self.role, self._orders, self._environment = role, (settings, arguments), environment
        self.start()

    def start(self, *, restarted: bool = False) -> None:
        self.line, theirs = Pipe()
        with theirs:
            command = [
                sys.executable,
                "-P",
                "-m",
                "cnnreg.service.rpc.child",
                self.role,
                str(theirs.fileno()),
            ]
            # In a group of its own, so that Ctrl-C reaches only the supervisor, which keeps the order.
            self.process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], env=self._environment, process_group=0
            )
        settings, arguments = self._orders
        self.line.send((replace(settings, restarted=restarted), arguments))
        self.started = time.monotonic()

    def listen(self) -> str | Exception:
        """What the child says next: that it is ready, or why it has stopped."""
        try:
            return self.line.recv()  # type: ignore[no-any-return]
        except EOFError, OSError:
            return CnnregError(f"a server process stopped with exit code {self.process.wait()}")

    def end(self, seconds: float) -> None:
        self.line.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        self.process.kill()
        self.process.wait()


def frontends_for(devices: Sequence[str], cores: int) -> int:
    """One Python process takes about 5,000 calls a second, and a GPU can answer three times as many."""
    return max(1, cores // 16 if "cpu" in devices else min(4 * len(devices), cores // 4))


def claim(address: Address, option: str) -> Address:
    """The address with its port settled, if it is free. Front ends that share a port can't tell."""
    try:
        family, *_, place = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0]
        with socket.create_server(place, family=family) as probe:
            return address._replace(port=probe.getsockname()[1])
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise UnavailableError(
            f"can't listen on {address} ({reason}); choose another with {option}"
        ) from error


def serve(settings: Settings, announce: Callable[[Settings, list[str]], None]) -> None:
    """Serve until SIGTERM or Ctrl-C. Once ready, `announce` gets the real addresses and the devices."""
    settings = replace(
        settings,
        listen=claim(settings.listen, "--listen"),
        metrics=settings.metrics and claim(settings.metrics, "--metrics"),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cnnreg-")))
        totals = CollectorRegistry()
        restarts = Counter("cnnreg_restarts", "Processes replaced", registry=totals)
        # With a heap for every thread, glibc would keep the largest image that each has ever decoded.
        environment = {"MALLOC_ARENA_MAX": str(settings.cores), "GRPC_VERBOSITY": "ERROR", **os.environ}
        if settings.metrics:
            environment["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
            multiprocess.MultiProcessCollector(totals, folder)  # type: ignore[no-untyped-call]
            start_http_server(settings.metrics.port, settings.metrics.host, totals)

        sockets = [folder / f"worker{number}" for number in range(len(settings.devices))]
        children: list[Child] = []
        stack.callback(_stop, children)
        children += (
            Child(WORKER, settings, each, environment) for each in zip(settings.devices, sockets, strict=True)
        )
        children += (Child(FRONTEND, settings, [sockets], environment) for _ in range(settings.frontends))
        announce(settings, _await_ready(children))
        while True:
            for child in _speaking(children):
                if isinstance(news := child.listen(), Exception):
                    log.error("replacing a process", extra={"child": child.process.pid, "error": str(news)})
                    restarts.inc()
                    child.end(0)
                    time.sleep(max(0, child.started + RESTART_PAUSE_SECONDS - time.monotonic()))
                    child.start(restarted=True)


def _speaking(children: Sequence[Child]) -> list[Child]:
    lines = wait([child.line for child in children])
    return [child for child in children if child.line in lines]


def _await_ready(children: Sequence[Child]) -> list[str]:
    descriptions: dict[Child, str] = {}
    while starting := [child for child in children if child not in descriptions]:
        for child in _speaking(starting):
            news = child.listen()
            if isinstance(news, Exception):
                raise news
            descriptions[child] = news
    return [descriptions[child] for child in children if child.role == WORKER]


def _stop(children: Sequence[Child]) -> None:
    """Front ends first, as they need the workers in order to drain. A second signal ends the wait."""
    try:
        for role, seconds in STOP_SECONDS.items():
            group = [child for child in children if child.role == role]
            for child in group:
                child.line.close()
            for child in group:
                child.end(seconds)
    finally:
        for child in children:
            child.end(0)
