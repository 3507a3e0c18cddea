"""How a graph uses the cores: all of them for a lone batch, and one for each batch under load."""

import atexit
import logging
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from cnnreg.errors import CnnregError
from cnnreg.service.inference.sessions import first_line, open_session

log = logging.getLogger(__name__)

PROVIDER = "CPUExecutionProvider"
REWRITER = "cnnreg.service.inference.rewriting"
# The session for load costs time and memory, so it waits until load has lasted longer than opening it takes.
PATIENCE_SECONDS, PATIENCE_PER_BYTE = 2.0, 2e-8
_SMALLEST_TO_REWRITE = 2**18  # bytes; a smaller graph has no layers that would repay a process

# Python needn't wait for a rewriting as it exits, but must not end a thread inside ONNX Runtime.
_opening = threading.Lock()
atexit.register(_opening.acquire)


class Cores:
    """Counts the threads at work inside its `with` blocks."""

    def __init__(self, count: int) -> None:
        self.count, self._busy = count, list[None]()

    @property
    def crowded(self) -> bool:
        return len(self._busy) >= self.count // 2

    @property
    def all_busy(self) -> bool:
        return len(self._busy) >= self.count

    def __enter__(self) -> None:
        self._busy.append(None)

    def __exit__(self, *_: object) -> None:
        self._busy.pop()


class Sessions:
    def __init__(self, graph: Path, cores: Cores, *, fixed_size: bool) -> None:
        self._cores, self._fixed_size = cores, fixed_size
        self.spread = open_session(graph, PROVIDER, {}, cores.count)
        self.for_load: Any = None
        self._patience = PATIENCE_SECONDS + PATIENCE_PER_BYTE * graph.stat().st_size
        self._unopened = [graph]

    def run(
        self, outputs: Sequence[str], inputs: Mapping[str, NDArray[Any]], *, crowded: bool = False
    ) -> Sequence[NDArray[Any]]:
        crowded, started = crowded or self._cores.crowded, time.monotonic()
        with self._cores:
            session = self.for_load if crowded and self.for_load else self.spread
            results: Sequence[NDArray[Any]] = session.run(outputs, inputs)
        if crowded:
            self._patience -= time.monotonic() - started
        if self._patience < 0 and self._unopened:
            with suppress(IndexError):  # another thread was first
                threading.Thread(target=self._open, args=[self._unopened.pop(), inputs], daemon=True).start()
        return results

    def _open(self, graph: Path, inputs: Mapping[str, NDArray[Any]]) -> None:
        """On the graph's rewritten form where it has one, and else on the graph itself."""
        try:
            with _rewritten(graph) as quicker:
                self.for_load = quicker and self._checked(self._open_with_one_thread(quicker), inputs)
        except (CnnregError, OSError) as error:
            log.warning("can't rewrite a graph for heavy load, so it runs more slowly: %s", error)
        if not self.for_load and self._cores.count > 1:
            with suppress(CnnregError):
                self.for_load = self._open_with_one_thread(graph)

    def _checked(self, session: Any, inputs: Mapping[str, NDArray[Any]]) -> Any:
        """The rewriting relies on inferred sizes, which for some imported graphs aren't the real ones."""
        noise = {name: _noise_like(given) for name, given in inputs.items()}
        try:
            with _opening:
                new, old = session.run(None, noise), self.spread.run(None, noise)
            agrees = all(map(_equal_but_for_rounding, new, old))
        except Exception as error:
            raise CnnregError(first_line(error)) from error
        if not agrees:
            raise CnnregError("its answers would change")
        return session

    def _open_with_one_thread(self, graph: Path) -> Any:
        with _opening:
            return open_session(graph, PROVIDER, {}, 1, keep_memory=self._fixed_size)


@contextmanager
def _rewritten(graph: Path) -> Iterator[Path | None]:
    """By another process: here it would stall every call, and leave hundreds of megabytes in the heap."""
    if graph.stat().st_size < _SMALLEST_TO_REWRITE:
        yield None
        return
    command = [sys.executable, "-P", "-m", REWRITER, str(graph)]
    with tempfile.TemporaryFile("w+") as complaints:
        child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=complaints, text=True, start_new_session=True)
        try:
            path = cast(IO[str], child.stdout).readline().strip()
            yield Path(path) if path else None
        finally:
            child.communicate("\n")
        if child.returncode:
            complaints.seek(0)
            raise CnnregError(complaints.read().strip().rpartition("\n")[2] or f"status {child.returncode}")


def _noise_like(given: NDArray[Any]) -> NDArray[Any]:
    """A caller's own values may be blank, or NaN, and then show nothing."""
    highest = 256 if given.dtype == np.uint8 else 1 if given.dtype.kind == "f" else None
    return np.random.default_rng(0).uniform(0, highest, given.shape).astype(given.dtype) if highest else given


def _equal_but_for_rounding(new: NDArray[Any], old: NDArray[Any]) -> bool:
    if old.dtype.kind != "f" or new.shape != old.shape:
        return np.array_equal(new, old)
    return np.allclose(new, old, rtol=0, atol=1e-4 * np.abs(old).max(initial=0))
