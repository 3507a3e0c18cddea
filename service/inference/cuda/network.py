"""One graph on a GPU, spread over as many sessions as its input shapes need.

cuDNN plans each input shape on first sight, which takes from 0.2 to several seconds, and a session keeps
only about eight plans. So batches are padded to a few sizes, no session is given more than eight shapes,
and all are planned before a lane is handed out: traffic never plans, and never waits for planning.
"""

import threading
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol
from weakref import WeakValueDictionary

from numpy.typing import NDArray

from cnnreg.service.inference.backend import Floats, Lane, OutOfMemoryError, Source
from cnnreg.service.inference.views import Size, View

SHAPES_PER_SESSION = 8
CROP_BATCHES = (1, 8, 32, 64, 128, 256)
WHOLE_IMAGE_BATCH_PIXELS = 48 * 224 * 224
# Up to here a batch takes about as long as its kernels take to launch, so padding is free.
SMALL_BATCH = 32


class Session(Protocol):
    def run(
        self, views: Sequence[tuple[Source, View]], rows: int, size: Size, outputs: Sequence[str]
    ) -> Sequence[Floats]:
        """Run a batch of `rows` views, of which those past the given ones are blank."""

    def run_tensors(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> Sequence[NDArray[Any]]: ...


class Sessions(Protocol):
    outputs: Sequence[str]

    def open(self, *, fuse: bool = False, half: bool = True) -> Session: ...


class CudaLane:
    def __init__(self, session: Session, batches: Sequence[int], depth: int) -> None:
        self._session, self._batches, self.depth = session, batches, depth

    def batch_size(self, waiting: int, running: Sequence[int]) -> int:
        """All that wait, unless much of their padded batch would be blank."""
        padded = self._padded(waiting)
        if padded <= SMALL_BATCH or waiting >= 0.75 * padded:
            return min(waiting, padded)
        return max((rows for rows in self._batches if rows <= waiting), default=waiting)

    def run(self, views: Sequence[tuple[Source, View]], outputs: Sequence[str]) -> Sequence[Floats]:
        results = self._session.run(views, self._padded(len(views)), views[0][1].size, outputs)
        return [result[: len(views)] for result in results]

    def _padded(self, count: int) -> int:
        return next((rows for rows in self._batches if rows >= count), self._batches[-1])


class CudaNetwork:
    def __init__(self, sessions: Sessions, *, fixed_size: bool) -> None:
        self.outputs: Collection[str] = sessions.outputs
        self._sessions, self._fixed_size = sessions, fixed_size
        # Weak, so that a session goes when the last model that uses its sizes does.
        self._lanes: WeakValueDictionary[Size | None, CudaLane] = WeakValueDictionary()
        self._as_it_is: Session | None = None
        self._lock = threading.Lock()

    def lanes(self, sizes: Collection[Size]) -> Mapping[Size, Lane]:
        lanes = {size: lane for size in sizes if (lane := self._lanes.get(size))}
        missing = sorted(set(sizes) - set(lanes))
        per_session = SHAPES_PER_SESSION // (len(CROP_BATCHES) if self._fixed_size else 2)
        for first in range(0, len(missing), per_session):
            # Fusing biases is worth its slow planning only for the one hot size.
            session = self._sessions.open(fuse=self._fixed_size)
            for size in missing[first : first + per_session]:
                # Two batches at once: one is cut or reduced while the other runs.
                lanes[size] = self._lanes[size] = CudaLane(session, self._plan(session, size), depth=2)
        return lanes

    def lane_for_any_size(self) -> Lane:
        """It plans as it goes, so it has its own session and never more than one worker."""
        lane = self._lanes.get(None) or CudaLane(self._sessions.open(), (1,), depth=1)
        return self._lanes.setdefault(None, lane)

    def run_tensors(
        self, inputs: Mapping[str, NDArray[Any]], outputs: Sequence[str]
    ) -> Sequence[NDArray[Any]]:
        with self._lock:
            self._as_it_is = self._as_it_is or self._sessions.open(half=False)
        return self._as_it_is.run_tensors(inputs, outputs)

    def _plan(self, session: Session, size: Size) -> list[int]:
        """Run each batch size once, and return those that fit in memory."""
        whole = min(16, max(2, WHOLE_IMAGE_BATCH_PIXELS // size.area // 2 * 2))
        planned: list[int] = []
        for rows in CROP_BATCHES if self._fixed_size else sorted({2, whole}):
            try:
                session.run([], rows, size, self._sessions.outputs[:1])
            except OutOfMemoryError:
                if not planned:
                    raise
                break
            planned.append(rows)
        return planned
