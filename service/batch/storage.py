"""What a job needs from a disk or a bucket. Paths are absolute, or start with s3://.

A fault of one file is an `InputError`, and becomes an error row. A fault of the storage is retried, and
then raised as another `CnnregError`, which stops the job.
"""

import errno
import functools
import io
import os
import posixpath
import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager
from itertools import takewhile
from typing import IO, Any, Concatenate, final

import msgspec
from fsspec.utils import glob_translate

from cnnreg.errors import CnnregError, ConflictError, InputError, UnavailableError, UsageError
from cnnreg.images import MAX_BYTES
from cnnreg.service.batch.streams import DaemonPool

S3 = "s3://"
WILDCARD = re.compile(r"[*?[]")
RETRY_PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 30.0, 30.0)  # seconds, on average
_FIRST_CONTACT_RETRIES = 6  # a store that has never answered is more likely mistyped than down
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOTDIR, errno.EISDIR}


class TooLongError(CnnregError):
    """A file is longer than its reader has room for at present."""


@final
class Stat(msgspec.Struct, frozen=True, gc=False, array_like=True):  # units' keys hash this array
    size: int
    stamp: str  # changes when the content does: size and time, or the ETag


class Store(ABC):
    readers: int  # how many threads read small files at once,
    files_per_read: int  # and how many each takes at a time
    has_answered = False

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """None unless there is a file."""

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def walk(self, folder: str, depth: int | None = None) -> Iterator[tuple[str, Stat | None]]:
        """Each file's path from `folder`, sorted as S3 sorts keys.

        A broken link has no `Stat`. Nor has a subfolder that may not be listed, whose name ends in a slash.
        """

    @abstractmethod
    def search(self, folder: str, pattern: str) -> Iterator[tuple[str, Stat | None]]:
        """The part of `walk` that a glob may match."""

    @abstractmethod
    def read_image(self, path: str, longest: int = MAX_BYTES) -> tuple[bytes | InputError, str | None]:
        """The content and its stamp. Raises `TooLongError` if it is within the limit but over `longest`."""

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

    def open(self, path: str) -> LargeFile:
        """A large file, read ahead in blocks."""
        stat = self.stat(path)
        if stat is None:
            raise InputError("there is no such file")
        return self._open(path, stat)

    def _open(self, path: str, stat: Stat) -> LargeFile:
        return LargeFile(self, path, stat)


class LargeFile(io.BufferedReader):
    """A file in a store. Reading it raises a `ConflictError` once it has changed."""

    def __init__(self, store: Store, path: str, stat: Stat) -> None:
        self._read_range = functools.partial(store.read_range, path, stat)
        super().__init__(_Blocks(self._read_range, stat.size), 2**16)

    def read_at(self, start: int, size: int) -> bytes:
        """Read a range. The file's position is undefined afterwards."""
        self.seek(start)
        return self.read(size)


def glob_depth(pattern: str) -> int | None:
    """How many levels of folders a glob spans, if there is a limit."""
    return None if "**" in pattern else pattern.count("/") + 1


def glob_levels(pattern: str) -> list[re.Pattern[str]]:
    """What a name must match at each level of folders, down to the first `**`."""
    return [re.compile(glob_translate(part)) for part in takewhile("**".__ne__, pattern.split("/"))]


def locate(typed: str) -> str:
    """A path that means the same in every process."""
    if "://" not in typed:
        return os.path.abspath(os.path.expanduser(typed))  # noqa: PTH100, PTH111
    if not typed.startswith(S3):
        raise UsageError(f"{typed} is neither a path nor an s3:// address")
    return S3 + posixpath.normpath(typed.removeprefix(S3))


def retrying[Owner: "Store", **Arguments, Result](
    operation: Callable[Concatenate[Owner, str, Arguments], Result],
) -> Callable[Concatenate[Owner, str, Arguments], Result]:
    """Retry a store's operation on a path for about two minutes, unless the fault can't pass.

    It wraps a call for every file, where tenacity's bookkeeping would cost more than the call.
    """

    def retried(owner: Owner, path: str, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        retries = 0
        while True:
            try:
                result = operation(owner, path, *args, **kwargs)
            except CnnregError:
                raise
            except Exception as error:
                pauses = RETRY_PAUSES if owner.has_answered else RETRY_PAUSES[:_FIRST_CONTACT_RETRIES]
                if retries >= len(pauses) or _is_lasting(error):
                    raise UnavailableError(f"can't use {path}: {describe(error)}") from error
                time.sleep(pauses[retries] * random.uniform(0.5, 1.5))  # or all readers would return at once
                retries += 1
            else:
                owner.has_answered = True
                return result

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


class _Blocks(io.RawIOBase):
    """A seekable file that keeps the block being read, and fetches the next few meanwhile."""

    SIZE, AHEAD = 2 * 2**20, 8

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
