"""One graph on a GPU, spread over as many sessions as its input shapes need.

cuDNN plans each input shape on first sight, and a session keeps only eight plans. So batches are padded to a
few sizes, no session is given more than eight shapes, and a batch runs only on a shape that has been planned.
"""

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import batched, takewhile
from weakref import WeakSet, WeakValueDictionary

import numpy as np

from cnnreg.errors import first_line
from cnnreg.service.inference import prepared
from cnnreg.service.inference.backend import GraphFile, GraphRunner, OutOfMemoryError, Sources
from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.cuda.gpu import Gpu
from cnnreg.service.inference.cuda.layout import SOURCE
from cnnreg.service.inference.cuda.sessions import Session, TensorSession, ViewSession
from cnnreg.service.inference.views import COLUMNS, SIZE, Ints, Size

log = logging.getLogger(__name__)

SHAPES_PER_SESSION = 8
# Largest first, so that the others fit in its working memory.
SMALL_BATCHES, LARGE_BATCHES = (32, 16, 4, 1), (256, 128, 64)
LARGEST_BATCH_PIXELS = 256 * 256 * 256
# This many take about as long as the kernels take to launch, so whole images need no smaller batch.
WHOLE_IMAGE_BATCH_PIXELS = 32 * 224 * 224
_PLANNING_THREADS = 4


class CudaRunner:
    """Runs views of one size. `grow` plans larger batches, in the background, once that many are waiting."""

    def __init__(self, depth: int = 2, grow: Callable[[CudaRunner], None] | None = None) -> None:
        self.depth, self._grow = depth, grow
        self.sessions: Mapping[int, ViewSession] = {}  # by the rows of their batches

    def plan(
        self, session: ViewSession, size: Size, batches: Iterable[int], most: int = SHAPES_PER_SESSION
    ) -> None:
        """Plan each batch that fits in memory, until there are `most`. Raises if it is left with none."""
        blank, shortage = (np.zeros(0, SOURCE), np.zeros((0, COLUMNS), np.int64)), None
        for rows in takewhile(lambda _: len(self.sessions) < most, batches):
            try:
                session.run(*blank, rows, size, session.outputs[:1])
                self.sessions = dict(sorted({**self.sessions, rows: session}.items()))
            except OutOfMemoryError as error:
                shortage = str(error)
                log.warning("running without batches of %d views, and so more slowly: %s", rows, shortage)
        if not self.sessions:
            raise OutOfMemoryError(shortage)

    def batch_size(self, waiting: int, running: Sequence[int], together: int = 1) -> int:
        """All that wait, unless much of a large batch would be blank. Behind a running batch, they gather."""
        if self._grow and waiting >= min(LARGE_BATCHES):
            threading.Thread(target=self._grow, args=[self], name="planning", daemon=False).start()
            self._grow = None
        padded = self._padded(waiting)
        if running and waiting < running[0]:
            return 0
        if padded <= max(SMALL_BATCHES) or waiting >= 0.75 * padded:
            return min(waiting, padded)
        return max(rows for rows in self.sessions if rows <= waiting)

    def run(self, sources: Sources, views: Ints, outputs: Sequence[str]) -> Sequence[Array]:
        rows = self._padded(len(views))
        return self.sessions[rows].run(sources, views, rows, Size(*views[0, SIZE].tolist()), outputs)

    def _padded(self, count: int) -> int:
        return next((rows for rows in self.sessions if rows >= count), max(self.sessions))


class CudaNetwork:
    def __init__(self, gpu: Gpu, graph: GraphFile) -> None:
        self.outputs: Collection[str] = ()
        self._gpu, self._graph = gpu, graph
        self._prepared = cache(partial(prepared.get, graph, prepared.FOR_GPU))
        self._sessions = WeakSet[Session]()
        # Weak, so that a session goes when the last model that uses its sizes does.
        self._runners: WeakValueDictionary[Size | None, CudaRunner] = WeakValueDictionary()
        self._as_it_is: TensorSession | None = None
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        return sum(session.size for session in self._sessions.copy())

    def runners(self, sizes: Collection[Size]) -> Mapping[Size, GraphRunner]:
        runners = {size: runner for size in sizes if (runner := self._runners.get(size))}
        missing = sorted(set(sizes) - set(runners), key=lambda size: -size.area)
        groups = batched(missing, SHAPES_PER_SESSION, strict=False)
        self._prepared()
        with ThreadPoolExecutor(_PLANNING_THREADS, "planning") as threads:
            for planned in threads.map(
                self._for_crops if self._graph.fixed_size else self._for_whole_images, groups
            ):
                runners |= planned
        self._runners.update(runners.items())
        return runners

    def runner_for_any_size(self) -> GraphRunner:
        """It plans as it goes, so it has its own session and never more than one thread."""
        if not (runner := self._runners.get(None)):
            runner = CudaRunner(depth=1)
            runner.sessions = {1: self._open()}
        return self._runners.setdefault(None, runner)

    def run_tensors(self, inputs: Mapping[str, Array], outputs: Sequence[str]) -> Sequence[Array]:
        with self._lock:
            if not self._as_it_is:
                graph = prepared.PreparedGraph(self._graph.path, self._graph.path.stat().st_size)
                self._as_it_is = self._count(TensorSession(self._gpu, graph))
        (tensor,) = inputs.values()
        return self._as_it_is.run(tensor, outputs)

    def _for_crops(self, sizes: Sequence[Size]) -> dict[Size, CudaRunner]:
        (size,) = sizes
        session, runner = self._open(), CudaRunner(grow=partial(self._plan_large_batches, size))
        runner.plan(session, size, SMALL_BATCHES)
        return {size: runner}

    def _for_whole_images(self, sizes: Sequence[Size]) -> dict[Size, CudaRunner]:
        session, runners = self._open(), {size: CudaRunner() for size in sizes}
        for size, runner in runners.items():
            pairs = max(1, round(WHOLE_IMAGE_BATCH_PIXELS / size.area / 2))  # an image and its mirror
            runner.plan(session, size, [min(2 * pairs, max(SMALL_BATCHES)), 1], most=1)
        return runners

    def _plan_large_batches(self, size: Size, runner: CudaRunner) -> None:
        """With biases fused into the convolutions, which is quicker but takes seconds to plan."""
        # The program's exit waits for the plan under way, but for no other.
        fitting = (rows for rows in LARGE_BATCHES if rows * size.area <= LARGEST_BATCH_PIXELS)
        try:
            runner.plan(
                self._open(fuse=True), size, takewhile(lambda _: threading.main_thread().is_alive(), fitting)
            )
        except Exception as error:
            log.warning("running without large batches, and so more slowly: %s", first_line(error))

    def _open(self, *, fuse: bool = False) -> ViewSession:
        graph = self._prepared()
        assert graph is not None
        return self._count(ViewSession(self._gpu, graph, fuse=fuse))

    def _count[Opened: Session](self, session: Opened) -> Opened:
        if session.left_on_cpu and not self.outputs:
            log.warning(
                "the GPU can't run %s, so the CPU does, slowly", ", ".join(sorted(session.left_on_cpu))
            )
        self._sessions.add(session)
        self.outputs = session.outputs
        return session
