"""What a job needs from a disk or a bucket. Paths are absolute, or start with s3://.

A fault of one file is an `InputError`, and becomes an error row. A fault of the storage is retried, and
then raised as another `CnnregError`, which stops the job.
"""

import errno
import functools
import io
import os
import posixpath
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import IO, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from cnnreg.errors import CnnregError, ConflictError, InputError, UnavailableError, UsageError

S3 = "s3://"
RETRY_PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0)
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOTDIR, errno.EISDIR}

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Owner = TypeVar("Owner")


class Stat(NamedTuple):
    size: int
    stamp: str  # changes when the content does: size and time, or the ETag


class Store(ABC):
    readers: int  # how many threads read small files at once,
    files_per_read: int  # and how many each takes at a time

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """None unless there is a file."""

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def walk(self, folder: str, depth: int | None = None) -> Iterator[tuple[str, Stat | None]]:
        """Each file's path from `folder`, sorted as S3 sorts keys. A broken link has no `Stat`."""

    @abstractmethod
    def read_image(self, path: str) -> tuple[bytes | InputError, str | None]:
        """The content and its stamp."""

    @abstractmethod
    def read_range(self, path: str, stat: Stat, start: int, size: int) -> bytes: ...

    @abstractmethod
    def read(self, path: str) -> bytes | None: ...

    @abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """Whole or not at all."""

    @abstractmethod
    def writing(self, path: str) -> AbstractContextManager[IO[bytes]]:
        """The same for a file too large for memory."""

    @abstractmethod
    def move(self, path: str, target: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def remove_folder(self, path: str) -> None: ...

    @abstractmethod
    def lock(self, path: str) -> AbstractContextManager[Callable[[], None]]:
        """Exclude other jobs until this one ends or dies. Gives a check that the lock still holds."""

    def open(self, path: str) -> IO[bytes]:
        """A large file, read ahead in blocks."""
        stat = self.stat(path)
        if stat is None:
            raise InputError("there is no such file")
        return io.BufferedReader(_Blocks(functools.partial(self.read_range, path, stat), stat.size), 2**16)


def store_for(path: str) -> Store:
    if path.startswith("/"):
        return _disk()
    if path.startswith(S3):
        return _bucket()
    raise InputError("only paths and s3:// addresses can be read")


def locate(typed: str) -> str:
    """A path that means the same in every process."""
    if "://" not in typed:
        return os.path.abspath(os.path.expanduser(typed))  # noqa: PTH100, PTH111
    if not typed.startswith(S3):
        raise UsageError(f"{typed} is neither a path nor an s3:// address")
    return S3 + posixpath.normpath(typed.removeprefix(S3))


def persistent(
    operation: Callable[Concatenate[Owner, str, Arguments], Result],
) -> Callable[Concatenate[Owner, str, Arguments], Result]:
    """Retry a store's operation on a path for about 15 seconds, unless the fault can't pass."""

    def retried(owner: Owner, path: str, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return operation(owner, path, *args, **kwargs)
            except CnnregError:
                raise
            except Exception as error:
                pause = next(pauses, None)
                if pause is None or _is_lasting(error):
                    raise UnavailableError(f"can't use {path}: {describe(error)}") from error
                time.sleep(pause)

    return retried


def describe(error: Exception) -> str:
    return " ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split())


def changed_while_read(path: str) -> ConflictError:
    return ConflictError(f"{path} changed while it was being read")


def in_use(path: str) -> ConflictError:
    return ConflictError(f"another job is writing this output (it holds {path}); wait for it, or stop it")


def _is_lasting(error: Exception) -> bool:
    refused = isinstance(error, PermissionError | FileNotFoundError | FileExistsError)
    return refused or getattr(error, "errno", None) in _LASTING


@functools.cache
def _disk() -> Store:
    from cnnreg.service.batch.disk import Disk

    return Disk()


@functools.cache
def _bucket() -> Store:
    try:
        from cnnreg.service.batch.bucket import Bucket
    except ModuleNotFoundError:
        raise UsageError("s3:// addresses need s3fs: pip install 'cnnreg[s3]'") from None
    return Bucket()


class _Blocks(io.RawIOBase):
    """A seekable file that keeps the block being read, and fetches the next few meanwhile."""

    SIZE, AHEAD = 2 * 2**20, 8

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0
        self._pool = ThreadPoolExecutor(self.AHEAD)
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
            start: self._blocks.get(start) or self._pool.submit(self._fetch, start, self.SIZE)
            for start in range(first, self._size, self.SIZE)[: self.AHEAD]
        }
        piece = memoryview(self._blocks[first].result())[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._blocks = {}
        super().close()
