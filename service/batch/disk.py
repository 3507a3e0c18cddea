"""Local and mounted file systems."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import filelock

from cnnreg.errors import InputError
from cnnreg.images import is_junk
from cnnreg.images.limits import check_length
from cnnreg.service.batch.storage import Stat, Store, changed_while_read, describe, in_use, persistent

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
_FAULTS_OF_ONE_FILE = _ABSENT | {errno.EACCES, errno.EPERM, errno.ENXIO}


class Disk(Store):
    readers, files_per_read = 4, 16

    @persistent
    def stat(self, path: str) -> Stat | None:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
        except OSError as error:
            if error.errno in _FAULTS_OF_ONE_FILE:
                return None
            raise
        return _stat(status) if stat.S_ISREG(status.st_mode) else None

    def is_folder(self, path: str) -> bool:
        return Path(path).is_dir()

    def walk(self, folder: str, depth: int | None = None) -> Iterator[tuple[str, Stat | None]]:
        def descend(prefix: str, ancestors: tuple[Path, ...]) -> Iterator[tuple[str, Stat | None]]:
            here = Path(folder, prefix).resolve()
            if here in ancestors or len(ancestors) == depth:  # a link can lead in a circle
                return
            if (is_junk(prefix) or here.name == "lost+found") and not os.access(here, os.R_OK):
                return
            for name in self._names(str(here)):
                if name.endswith("/"):
                    yield from descend(prefix + name, (*ancestors, here))
                else:
                    yield prefix + name, self.stat(f"{folder}/{prefix}{name}")

        return descend("", ()) if self.is_folder(folder) else iter(())

    @persistent
    def _names(self, folder: str) -> Iterator[str]:
        with os.scandir(folder) as entries:
            # They wait as one string, in a fifth of the memory of a list.
            names = "\0".join(sorted(entry.name + "/" * _leads_to_folder(entry) for entry in entries))
        return (found[0] for found in re.finditer("[^\0]+", names))

    @persistent
    def read_image(self, path: str) -> tuple[bytes | InputError, str | None]:
        try:
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe must not hang
        except OSError as error:
            if error.errno in _FAULTS_OF_ONE_FILE:
                return InputError(f"the file can't be read: {describe(error)}"), None
            raise
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode):
                return InputError("this is not a file"), None
            size, stamp = _stat(status)
            try:
                check_length(size)
            except InputError as error:
                return error, stamp
            content = os.read(file, size)
            while len(content) < size and (more := os.read(file, size - len(content))):
                content += more
            return content, stamp
        finally:
            os.close(file)

    @persistent
    def read_range(self, path: str, stat: Stat, start: int, size: int) -> bytes:
        with Path(path).open("rb") as file:
            if _stat(os.fstat(file.fileno())) != stat:
                raise changed_while_read(path)
            file.seek(start)
            return file.read(size)

    @persistent
    def read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return Path(path).read_bytes()
        return None

    @persistent
    def write(self, path: str, content: bytes) -> None:
        with self.writing(path) as file:
            file.write(content)

    @contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        partial = Path(path).with_name(f".{uuid.uuid4().hex}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _replace(partial, Path(path))
        finally:
            partial.unlink(missing_ok=True)

    @persistent
    def move(self, path: str, target: str) -> None:
        _replace(Path(path), Path(target))

    @persistent
    def remove(self, path: str) -> None:
        Path(path).unlink(missing_ok=True)

    def remove_folder(self, path: str) -> None:
        shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def lock(self, path: str) -> Iterator[Callable[[], None]]:
        try:
            held = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise in_use(path) from None
        with held:
            yield lambda: None  # the kernel keeps it for as long as the process lives


def _stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno in _FAULTS_OF_ONE_FILE:
            return False
        raise


def _replace(path: Path, target: Path) -> None:
    """Rename, and keep the renames in order through a power cut."""
    path.replace(target)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
