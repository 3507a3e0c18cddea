"""Local and mounted file systems."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import filelock

from cnnreg.errors import InputError
from cnnreg.images import MAX_BYTES, is_junk
from cnnreg.images.limits import check_length
from cnnreg.registry.blobs import partial_file, publish
from cnnreg.service.batch.storage import (
    LargeFile,
    Stat,
    Store,
    TooLongError,
    changed_while_read,
    describe,
    glob_depth,
    glob_levels,
    in_use,
    retrying,
)

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
_FAULTS_OF_ONE_FILE = _ABSENT | {errno.EACCES, errno.EPERM, errno.ENXIO}


class Disk(Store):
    readers, files_per_read = 4, 16

    @retrying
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
        return self._walk(folder, depth, ())

    def search(self, folder: str, pattern: str) -> Iterator[tuple[str, Stat | None]]:
        return self._walk(folder, glob_depth(pattern), glob_levels(pattern))

    def _walk(
        self, folder: str, depth: int | None, patterns: Sequence[re.Pattern[str]]
    ) -> Iterator[tuple[str, Stat | None]]:
        """Walk, keeping at each of the first levels only the names that match its pattern."""
        circular: set[str] = set()  # folders from which links lead in a circle

        def descend(prefix: str, here: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, Stat | None]]:
            names = self._names(here, required=not prefix)
            if names is None:
                if not (is_junk(prefix) or here.endswith("/lost+found")):
                    yield prefix, None
                return
            if len(ancestors) < len(patterns):
                names = (name for name in names if patterns[len(ancestors)].match(name.rstrip("/")))
            route = (*ancestors, here)
            for name in names:
                if name[-1] != "/":
                    yield prefix + name, self.stat(f"{folder}/{prefix}{name}")
                elif len(route) != depth:
                    child = str(Path(here, name))
                    # Path.is_symlink raises in a folder that may be listed but not entered.
                    linked = os.path.islink(child)  # noqa: PTH114
                    target = os.path.realpath(child) if linked else child
                    # Among folders that all link to each other, routes multiply even if none repeats a step.
                    if target in route or (linked and target in circular):
                        circular.update(route)
                    else:
                        yield from descend(prefix + name, target, route)

        return descend("", os.path.realpath(folder), ()) if self.is_folder(folder) else iter(())

    @retrying
    def _names(self, folder: str, required: bool) -> Iterator[str] | None:
        """A folder's names in order, with a slash after each subfolder's. None if listing it is forbidden."""
        try:
            with os.scandir(folder) as entries:
                # They wait as one string, in a fifth of the memory of a list.
                names = "\0".join(sorted(entry.name + "/" * _leads_to_folder(entry) for entry in entries))
        except PermissionError:
            if required:
                raise
            return None
        return (found[0] for found in re.finditer("[^\0]+", names))

    @retrying
    def read_image(self, path: str, longest: int = MAX_BYTES) -> tuple[bytes | InputError, str | None]:
        try:
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe must not hang
        except OSError as error:
            if error.errno in _FAULTS_OF_ONE_FILE:
                what = "the folder can't be listed" if path.endswith("/") else "the file can't be read"
                return InputError(f"{what}: {describe(error)}"), None
            raise
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode):
                return InputError("this is not a file"), None
            size, stamp = status.st_size, _stat(status).stamp
            try:
                check_length(size)
            except InputError as error:
                return error, stamp
            if size > longest:
                raise TooLongError
            content = os.read(file, size)
            while len(content) < size and (more := os.read(file, size - len(content))):
                content += more
            return content, stamp
        finally:
            os.close(file)

    @retrying
    def read_range(self, path: str, stat: Stat, start: int, size: int) -> bytes:
        with Path(path).open("rb") as file:
            if _stat(os.fstat(file.fileno())) != stat:
                raise changed_while_read(path)
            file.seek(start)
            return file.read(size)

    def _open(self, path: str, stat: Stat) -> LargeFile:
        return _LocalFile(self, path, stat)

    @retrying
    def read(self, path: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return Path(path).read_bytes()
        return None

    @retrying
    def write(self, path: str, content: bytes) -> None:
        with self.writing(path) as file:
            file.write(content)

    @contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        with partial_file(Path(path).parent) as partial:
            with partial.open("wb") as file:
                yield file
            publish(partial, Path(path))

    @retrying
    def move(self, path: str, target: str) -> None:
        publish(Path(path), Path(target))

    @retrying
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


class _LocalFile(LargeFile):
    """Reads a range straight into the caller's bytes, and leaves reading ahead to the kernel."""

    def __init__(self, disk: Disk, path: str, stat: Stat) -> None:
        self._stat, self._descriptor = stat, -1
        super().__init__(disk, path, stat)
        with suppress(OSError):  # every read then takes the slow way, which reports it
            self._descriptor = os.open(path, os.O_RDONLY)

    def read_at(self, start: int, size: int) -> bytes:
        try:
            content = os.pread(self._descriptor, size, start)
            if len(content) == size and _stat(os.fstat(self._descriptor)) == self._stat:
                return content
        except OSError:
            pass
        return self._read_range(start, size)  # opens the file again, retries and names the fault

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1
        super().close()


def _stat(status: os.stat_result) -> Stat:
    return Stat(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno in _FAULTS_OF_ONE_FILE:
            return False
        raise
