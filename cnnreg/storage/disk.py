"""Local and mounted file systems."""

import errno
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

from cnnreg.errors import InputError
from cnnreg.storage.atomic import publish, replacing
from cnnreg.storage.globs import glob_depth, glob_levels
from cnnreg.storage.store import Entry, Stat, Store, changed_while_read, describe, in_use, retrying

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG}
_FAULTS_OF_ONE_FILE = _ABSENT | {errno.EACCES, errno.EPERM, errno.ENXIO}


class Disk(Store):
    readers = 4  # threads; more would only contend for the interpreter
    files_per_read = 16  # since a cached file is read faster than a thread wakes

    @retrying
    def stat(self, path: str) -> Stat | None:
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
        except OSError as error:
            if error.errno in _FAULTS_OF_ONE_FILE:
                return None
            raise
        return stat_of(status) if stat.S_ISREG(status.st_mode) else None

    def is_folder(self, path: str) -> bool:
        return Path(path).is_dir()

    @retrying
    def entries(self, folder: str) -> list[Entry]:
        found = []
        # Not glob(), which takes a folder that it may not read for an empty one.
        for path in Path(folder).iterdir() if self.is_folder(folder) else ():
            with suppress(FileNotFoundError):  # a partial file that has just been published
                status = path.stat()
                found.append(Entry(path.name, status.st_size, datetime.fromtimestamp(status.st_mtime, UTC)))
        return found

    def walk(self, folder: str, pattern: str = "**") -> Iterator[tuple[str, Stat | None]]:
        depth, patterns = glob_depth(pattern), glob_levels(pattern)
        circular: set[str] = set()  # folders from which links lead in a circle

        def descend(prefix: str, here: str, ancestors: tuple[str, ...]) -> Iterator[tuple[str, Stat | None]]:
            names = self._names(here, required=not prefix)
            if names is None:
                if not here.endswith("/lost+found"):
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
        """List a folder in order, with a slash after each subfolder. None if listing it is forbidden."""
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
    def read_within(self, path: str, longest: int) -> tuple[bytes | None, Stat]:
        try:
            file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # opening a pipe must not hang
        except OSError as error:
            if error.errno in _FAULTS_OF_ONE_FILE:
                what = "the folder can't be listed" if path.endswith("/") else "the file can't be read"
                raise InputError(f"{what}: {describe(error)}") from None
            raise
        try:
            status = os.fstat(file)
            if not stat.S_ISREG(status.st_mode):
                raise InputError("this is not a file")
            if (size := status.st_size) > longest:
                return None, stat_of(status)
            content = os.read(file, size)
            while len(content) < size and (more := os.read(file, size - len(content))):
                content += more
            return content, stat_of(status)
        finally:
            os.close(file)

    @retrying
    def read_range(self, path: str, stat: Stat, start: int, size: int) -> bytes:
        with Path(path).open("rb") as file:
            if stat_of(os.fstat(file.fileno())) != stat:
                raise changed_while_read(path)
            file.seek(start)
            return file.read(size)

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
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            yield file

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
        import filelock  # slow to import, and the registry takes no such lock

        try:
            held = filelock.FileLock(path).acquire(blocking=False)
        except filelock.Timeout:
            raise in_use(path) from None
        with held:
            yield lambda: None  # the kernel keeps it for as long as the process lives


def stat_of(status: os.stat_result) -> Stat:
    return Stat(status.st_size, f"{status.st_size}-{status.st_mtime_ns}")


def _leads_to_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno in _FAULTS_OF_ONE_FILE:
            return False
        raise
