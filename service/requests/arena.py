"""Shared memory through which images reach a device's process, which then never copies them."""

import ctypes
import mmap
import os
import tempfile
import threading
from bisect import bisect_left, insort
from itertools import accumulate
from typing import BinaryIO, NamedTuple

import numpy as np

from cnnreg.errors import OverloadedError
from cnnreg.images.memory import usable_memory
from cnnreg.limits import MAX_REQUEST_BYTES
from cnnreg.service.inference.batches import KIND, PIXELS, ImageBatch, Pixels
from cnnreg.service.inference.views import Ints
from cnnreg.service.requests.admission import FULL

# Only the pages that have been written take memory, but all count against a limit on address space.
SMALLEST, LARGEST = 3 * MAX_REQUEST_BYTES, 2**31
_ALIGNMENT = 64
_CLOSE_ON_EXEC = 1


class PackedImages(NamedTuple):
    """An `ImageBatch` whose data is in an arena."""

    starts: list[int]
    lengths: list[int]
    headers: Ints
    profiles: list[bytes | None]
    layouts: list[tuple[str, tuple[int, ...]]] | None  # the dtype and shape of each, if they are arrays

    def unpack(self, memory: Pixels) -> ImageBatch:
        data = [memory[start : start + n] for start, n in zip(self.starts, self.lengths, strict=True)]
        if self.layouts:
            data = [
                flat.view(kind).reshape(shape) for flat, (kind, shape) in zip(data, self.layouts, strict=True)
            ]
        return ImageBatch(data, self.headers, self.profiles)


class Arena:
    """The writer's side. A batch takes the lowest gap that fits, so steady traffic reuses the same pages.

    Pages past the first `kept` bytes are given back after use.
    """

    def __init__(self, kept: int) -> None:
        self.file, self._kept = _nameless_file(), kept
        size = min(LARGEST, max(SMALLEST, int(usable_memory()) // 4))
        self.file.truncate(size)
        self._memory = mmap.mmap(self.file.fileno(), 0)
        self._used = [(size, size)]  # starts and ends, in order
        self._lock = threading.Lock()

    def pack(self, images: ImageBatch) -> PackedImages:
        data, layouts = images.data, None
        if images.headers[0, KIND] >= PIXELS:
            layouts = [(each.dtype.str, each.shape) for each in data]
            data = [np.ascontiguousarray(each).data.cast("B") for each in data]
        lengths = list(map(len, data))
        *offsets, size = accumulate((length + -length % _ALIGNMENT for length in lengths), initial=0)
        first = self._reserve(size + -size % mmap.PAGESIZE)
        starts = [first + offset for offset in offsets]
        for start, content in zip(starts, data, strict=True):
            self._memory[start : start + len(content)] = content
        return PackedImages(starts, lengths, images.headers, images.profiles, layouts)

    def free(self, images: PackedImages) -> None:
        with self._lock:
            start, end = self._used.pop(bisect_left(self._used, (images.starts[0], 0)))
            if end > self._kept and hasattr(mmap, "MADV_REMOVE"):
                self._memory.madvise(mmap.MADV_REMOVE, start, end - start)

    def _reserve(self, size: int) -> int:
        with self._lock:
            free = 0
            for start, end in self._used:
                if start - free >= size:
                    insort(self._used, (free, free + size))
                    return free
                free = end
        raise OverloadedError(FULL.format("too many bytes are queued"))


def _nameless_file() -> BinaryIO:
    """In memory where the system allows, but not in /dev/shm, which has 64 MB in a container."""
    if create := getattr(ctypes.CDLL(None), "memfd_create", None):  # some builds of Python lack `os`'s
        return os.fdopen(create(b"cnnreg", _CLOSE_ON_EXEC), "r+b")
    return tempfile.TemporaryFile()


def attach(descriptor: int) -> Pixels:
    """The reader's side."""
    with os.fdopen(descriptor, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
