"""Shards and outputs as seekable files, read ahead in blocks."""

import errno
import functools
import io
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from cnnreg.errors import InputError
from cnnreg.service.batch.streams import DaemonPool
from cnnreg.storage import S3, Stat, store_for
from cnnreg.storage.disk import stat_of


def open_large(path: str) -> LargeFile:
    """Open a file on a disk or in a bucket."""
    stat = store_for(path).stat(path)
    if stat is None:
        raise InputError("there is no such file")
    return (LargeFile if path.startswith(S3) else _LocalFile)(path, stat)


class LargeFile(io.BufferedReader):
    """A file in a store. Reading it raises a `ConflictError` once it has changed."""

    def __init__(self, path: str, stat: Stat) -> None:
        self._read_range = functools.partial(store_for(path).read_range, path, stat)
        super().__init__(_Blocks(self._read_range, stat.size), 2**16)

    def read_at(self, start: int, size: int) -> bytes:
        """Read a range. The file's position is undefined afterwards."""
        self.seek(start)
        return self.read(size)


class _LocalFile(LargeFile):
    """Reads a range straight into the caller's bytes, and leaves reading ahead to the kernel."""

    def __init__(self, path: str, stat: Stat) -> None:
        self._stat, self._descriptor = stat, -1
        super().__init__(path, stat)
        with suppress(OSError):  # every read then takes the slow way, which reports it
            self._descriptor = os.open(path, os.O_RDONLY)

    def read_at(self, start: int, size: int) -> bytes:
        try:
            content = os.pread(self._descriptor, size, start)
            if len(content) == size and stat_of(os.fstat(self._descriptor)) == self._stat:
                return content
        except OSError:
            pass
        return self._read_range(start, size)  # opens the file again, retries and names the fault

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        super().close()


class _Blocks(io.RawIOBase):
    """A seekable file that keeps the block being read, and fetches the next few meanwhile."""

    SIZE = 2 * 2**20  # bytes; enough that a request's latency matters little
    AHEAD = 8  # blocks, each on a connection of its own

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._size, self._position = size, 0
        self._pool = DaemonPool[int, bytes](lambda start: fetch(start, _Blocks.SIZE), self.AHEAD)
        self._blocks: dict[int, Future[bytes]] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "the file is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        offset = self._position % self.SIZE
        first = self._position - offset
        self._blocks = {
            start: self._blocks.get(start) or self._pool.submit(start)
            for start in range(first, self._size, self.SIZE)[: self.AHEAD]
        }
        piece = memoryview(self._blocks[first].result())[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._pool.close()
        self._blocks = {}
        super().close()
