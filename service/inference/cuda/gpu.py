"""A GPU's streams and memory, and the launch of the kernel that cuts views."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy as cp
import numpy as np

from cnnreg.service.inference.batches import Array
from cnnreg.service.inference.cuda.faults import explained
from cnnreg.service.inference.cuda.kernel import compiled, cut_views
from cnnreg.service.inference.cuda.layout import MEMORY_LENGTH, MEMORY_START, kernel_table
from cnnreg.service.inference.cuda.memory import NetworkMemory
from cnnreg.service.inference.views import Ints, Size

BLOCK = Size(8, 32)
_cut_views = compiled(cut_views)


class Gpu:
    """All networks run in turn on the `compute` stream. Decoding and copies overlap them on other streams."""

    def __init__(self, index: int) -> None:
        self.index = index
        with cp.cuda.Device(index) as device:
            self.card_bytes: int = device.mem_info[1]
            self.memory = NetworkMemory(index, self.card_bytes)
            # For images and batches of views. At its limit, it gives back the blocks that it has kept.
            self._pool = cp.cuda.MemoryPool()
            self._pool.set_limit(self.card_bytes // 8)
            self.compute = cp.cuda.Stream(non_blocking=True)
            everything = cp.cuda.UnownedMemory(MEMORY_START, MEMORY_LENGTH, None, index)
            self._memory = cp.ndarray(MEMORY_LENGTH, cp.uint8, cp.cuda.MemoryPointer(everything, 0))
        self._idle_streams: list[Any] = []  # never destroyed, as an image is freed on the stream that made it

    @contextmanager
    def using(self, stream: Any = None) -> Iterator[Any]:
        """Make this GPU and a stream current, by default a spare one, and explain CUDA's errors."""
        with cp.cuda.Device(self.index), cp.cuda.using_allocator(self._pool.malloc):
            current = stream or self._spare_stream()
            try:
                with current, explained(current.synchronize):
                    yield current
            finally:
                if not stream:
                    self._idle_streams.append(current)

    def _spare_stream(self) -> Any:
        try:
            return self._idle_streams.pop()
        except IndexError:
            return cp.cuda.Stream(non_blocking=True, priority=-1)  # its work is short

    def upload(self, values: Array) -> Any:
        with self.using() as stream:
            array = cp.asarray(np.ascontiguousarray(values))
            stream.synchronize()
        return array

    def download(self, address: int, shape: list[int]) -> Array:
        """Floats that the device has finished writing."""
        values = np.empty(shape, np.float32)
        with self.using() as stream:
            runtime = cp.cuda.runtime
            runtime.memcpyAsync(
                values.ctypes.data, address, values.nbytes, runtime.memcpyDeviceToHost, stream.ptr
            )
            stream.synchronize()
        return values

    def cut(self, rasters: Ints, views: Ints, rows: int, size: Size, normalization: Any) -> Any:
        """Queue a batch of `rows` views on the current stream. Those past the given ones are blank."""
        batch = cp.zeros((rows, *size, 3), cp.float16)
        if len(views):
            blocks = (-(-size.width // BLOCK.width), -(-size.height // BLOCK.height), len(views))
            arguments = (self._memory, cp.asarray(kernel_table(rasters, views)), normalization, batch)
            _cut_views(blocks, (BLOCK.width, BLOCK.height), arguments)
        return batch
