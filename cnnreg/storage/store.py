"""What a disk and a bucket have in common, and how both retry. Paths are absolute, or start with s3://.

A fault of one file is an `InputError`. A fault of the storage is retried, and then raised as another
`CnnregError`.
"""

import errno
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from typing import IO, Concatenate, NamedTuple, final

import msgspec

from cnnreg.errors import CnnregError, ConflictError, UnavailableError

S3 = "s3://"
# Seconds, on average. Together they outlast a restart of the storage.
RETRY_PAUSES = (0.1, 0.3, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 30.0, 30.0)
_FIRST_CONTACT_RETRIES = 6  # a store that has never answered is more likely mistyped than down
_LASTING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.ENOTDIR, errno.EISDIR}


@final
class Stat(msgspec.Struct, frozen=True, gc=False, array_like=True):  # units' keys hash this array
    size: int
    stamp: str  # changes when the content does: size and time, or the ETag


class Entry(NamedTuple):
    name: str
    size: int
    written: datetime


class Store(ABC):
    """A disk or a bucket. `retries` sets a lower limit, for a caller that can't wait long."""

    readers: int  # how many threads read small files at once,
    files_per_read: int  # and how many each takes at a time
    has_answered = False

    def __init__(self, retries: int | None = None) -> None:
        self.retries = retries

    @abstractmethod
    def stat(self, path: str) -> Stat | None:
        """Return a file's size and stamp, or None if there is no file."""

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def entries(self, folder: str) -> list[Entry]:
        """List the files directly in a folder. A missing folder has none."""

    @abstractmethod
    def walk(self, folder: str, pattern: str = "**") -> Iterator[tuple[str, Stat | None]]:
        """Yield each file's path from `folder`, sorted as S3 sorts keys. Skips what the glob can't match.

        A broken link has no `Stat`. Nor has a subfolder that may not be listed, whose name ends in a slash.
        """

    @abstractmethod
    def read_within(self, path: str, longest: int) -> tuple[bytes | None, Stat]:
        """Read a user's file, unless it has over `longest` bytes. Raises `InputError` if it alone fails."""

    @abstractmethod
    def read_range(self, path: str, stat: Stat, start: int, size: int) -> bytes:
        """Read part of a file. Raises `ConflictError` if the file no longer has this `Stat`."""

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """Read one of our own files, or return None if it is missing."""

    @abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """Store a file whole or not at all."""

    @abstractmethod
    def writing(self, path: str) -> AbstractContextManager[IO[bytes]]:
        """Open a file too large for memory, to be stored whole or not at all."""

    @abstractmethod
    def move(self, path: str, target: str) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None: ...

    @abstractmethod
    def remove_folder(self, path: str) -> None: ...

    @abstractmethod
    def lock(self, path: str) -> AbstractContextManager[Callable[[], None]]:
        """Exclude other jobs until this one ends or dies. Gives a check that the lock still holds."""


def retrying[Owner: "Store", **Arguments, Result](
    operation: Callable[Concatenate[Owner, str, Arguments], Result],
) -> Callable[Concatenate[Owner, str, Arguments], Result]:
    """Retry a store's operation on a path, unless the fault can't pass.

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
                most = owner.retries or (len(RETRY_PAUSES) if owner.has_answered else _FIRST_CONTACT_RETRIES)
                pauses = RETRY_PAUSES[:most]
                if retries >= len(pauses) or _is_lasting(error):
                    raise UnavailableError(f"can't use {path}: {describe(error)}") from error
                time.sleep(pauses[retries] * random.uniform(0.5, 1.5))  # or all readers would return at once
                retries += 1
            else:
                owner.has_answered = True
                return result

    return retried


def describe(error: Exception) -> str:
    """Put another library's error into one line."""
    return " ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split())


def changed_while_read(path: str) -> ConflictError:
    return ConflictError(f"{path} changed while it was being read")


def in_use(path: str) -> ConflictError:
    return ConflictError(f"another job is writing this output (it holds {path}); wait for it, or stop it")


def _is_lasting(error: Exception) -> bool:
    refused = isinstance(error, PermissionError | FileNotFoundError | FileExistsError)
    return refused or getattr(error, "errno", None) in _LASTING
