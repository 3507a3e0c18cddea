"""Finding the image that kills a process, so that the next process refuses it.

A process notes the images that it is decoding in a mapped file, which outlasts it. The next process takes
them for suspects, since anything may have killed the last, and decodes each one alone. A suspect that
kills that process too is fatal. The folder holds:

NAME.decoding    a process's notes, locked for as long as it lives
KEY.suspect      an image that was being decoded at a death
KEY.fatal        an image that is being decoded alone, or that never came back from it
"""

import fcntl
import logging
import mmap
import threading
import time
import uuid
import zlib
from array import array
from collections.abc import Buffer, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import filelock

from cnnreg.errors import InputError

log = logging.getLogger(__name__)

FATAL = (
    "decoding this image killed the process twice, for lack of memory or by a fault in the decoder; "
    "scale it down or save it again"
)
_SLOTS = 1024  # more than there are threads that decode
_LONGEST_DECODE_SECONDS = 30
_logs: list[CrashLog] = []


@contextmanager
def recording_crashes(folder: Path) -> Iterator[None]:
    """Keep a crash log for this process, in a folder that the processes which replace it will use too."""
    with ExitStack() as stack:
        try:
            _logs.append(opened := CrashLog(folder, stack))
            stack.callback(_logs.remove, opened)
        except OSError as error:
            log.warning("an image that kills this process won't be noticed: %s", error)
        yield


def watched(data: Buffer) -> AbstractContextManager[None]:
    """The context in which to decode a file. Raises InputError for a fatal one."""
    return _logs[-1].decoding(data) if _logs else nullcontext()


@contextmanager
def between_suspects(folder: Path) -> Iterator[None]:
    """The context in which to kill a process on purpose, so that no suspect gets the blame."""
    with ExitStack() as stack:
        with suppress(OSError):  # a timeout too
            if folder.is_dir():
                stack.enter_context(filelock.FileLock(folder / "lock", timeout=_LONGEST_DECODE_SECONDS))
        yield


def count_fatal(folder: Path) -> int:
    return len(list(folder.glob("*.fatal")))


class CrashLog:
    """One process's notes, which last until `stack` closes."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._folder, self._gate, self._free = folder, threading.Lock(), list(range(_SLOTS))
        folder.mkdir(parents=True, exist_ok=True)
        with self._folder_lock():
            for notes in folder.glob("*.decoding"):
                self._collect_if_dead(notes)
            self._known = {int(path.stem) for path in (*folder.glob("*.suspect"), *folder.glob("*.fatal"))}
            file = stack.enter_context((path := folder / f"{uuid.uuid4().hex}.decoding").open("w+b", 0))
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
        file.write(bytes(8 * _SLOTS))  # a sparse file would raise SIGBUS on a full disk
        self._slots = memoryview(mmap.mmap(file.fileno(), 0)).cast("Q")

    @contextmanager
    def decoding(self, data: Buffer) -> Iterator[None]:
        key = len(memoryview(data)) << 32 | zlib.crc32(data)
        if key in self._known:
            with self._alone(key):
                yield
            return
        with self._gate:
            slot = self._free.pop()
        self._slots[slot] = key
        try:
            yield
        finally:
            self._slots[slot] = 0
            self._free.append(slot)

    @contextmanager
    def _alone(self, key: int) -> Iterator[None]:
        fatal = self._folder / f"{key}.fatal"
        with self._folder_lock():  # another process may be trying the same image
            if fatal.exists():
                raise InputError(FATAL)
            with self._gate:
                while len(self._free) < _SLOTS:
                    time.sleep(0.005)
                with suppress(FileNotFoundError):  # another process has cleared it
                    fatal.with_suffix(".suspect").rename(fatal)
                try:
                    yield
                finally:
                    fatal.unlink(missing_ok=True)
                    self._known.discard(key)

    def _collect_if_dead(self, notes: Path) -> None:
        with suppress(BlockingIOError, FileNotFoundError), notes.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for key in filter(None, array("Q", file.read())):
                (self._folder / f"{key}.suspect").touch()
            notes.unlink()

    def _folder_lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / "lock")
