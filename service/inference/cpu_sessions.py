"""How a graph uses the cores: all of them for a lone batch, and one for each batch under load."""

import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from cnnreg.errors import CnnregError
from cnnreg.service.inference.sessions import open_session

log = logging.getLogger(__name__)

PROVIDER = "CPUExecutionProvider"
# The session for load costs time and memory, so it waits until load has lasted longer than opening it takes.
PATIENCE_SECONDS, PATIENCE_PER_BYTE = 2.0, 2e-8


class Cores:
    """Counts the threads at work inside its `with` blocks."""

    def __init__(self, count: int) -> None:
        self.count, self._busy = count, list[None]()

    @property
    def crowded(self) -> bool:
        return len(self._busy) >= self.count // 2

    def __enter__(self) -> None:
        self._busy.append(None)

    def __exit__(self, *_: object) -> None:
        self._busy.pop()


class Sessions:
    def __init__(self, graph: Path, cores: Cores) -> None:
        self._cores = cores
        self.spread = open_session(graph, PROVIDER, {}, cores.count)
        self.for_load: Any = None
        self._patience = PATIENCE_SECONDS + PATIENCE_PER_BYTE * graph.stat().st_size
        self._unopened = [graph]

    def run(self, outputs: Sequence[str], inputs: Mapping[str, NDArray[Any]]) -> Sequence[NDArray[Any]]:
        crowded, started = self._cores.crowded, time.monotonic()
        with self._cores:
            session = self.for_load if crowded and self.for_load else self.spread
            results: Sequence[NDArray[Any]] = session.run(outputs, inputs)
        if crowded:
            self._patience -= time.monotonic() - started
        if self._patience < 0 and self._unopened:
            with suppress(IndexError):  # another thread was first
                threading.Thread(target=self._open, args=[self._unopened.pop()], daemon=False).start()
        return results

    def _open(self, graph: Path) -> None:
        try:
            self.for_load = open_for_load(graph)
        except (CnnregError, OSError, subprocess.CalledProcessError) as error:
            log.warning("can't prepare a graph for heavy load, so it runs more slowly: %s", error)


def open_for_load(graph: Path) -> Any:
    """A session with one thread, on the graph's Winograd form where it has one."""
    with tempfile.TemporaryDirectory(prefix="cnnreg-") as folder:
        quicker = Path(folder, "graph.onnx")
        # In this process, the rewriting would stall every call and leave hundreds of megabytes in the heap.
        program = [sys.executable, "-P", str(Path(__file__).with_name("winograd.py"))]
        subprocess.run([*program, graph, quicker], check=True, capture_output=True, start_new_session=True)
        return open_session(quicker if quicker.exists() else graph, PROVIDER, {}, 1)
