"""Files named by their SHA-256, in a folder."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Protocol

from cnnreg.registry.manifest import Blob

BLOB_NAME = re.compile(r"[0-9a-f]{64}")
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{32}\.partial")


class StoredBlob(NamedTuple):
    name: str
    size: int
    written: datetime


class BlobStore(Protocol):
    def check_writable(self) -> None: ...

    def put(self, source: Path) -> Blob:
        """Store a file whole or not at all. This replaces, and so repairs, an earlier copy."""

    def touch(self, name: str) -> None:
        """Store an empty file."""

    def holds(self, blob: Blob) -> bool: ...

    def measure(self, blob: Blob) -> Blob | None:
        """What is really stored under this blob's name."""

    def fetch(self, blob: Blob) -> Path | None:
        """A local file, unless the blob is missing or altered."""

    def entries(self) -> list[StoredBlob]: ...

    def remove(self, names: Iterable[str]) -> None: ...


def measure_file(path: Path) -> Blob:
    with path.open("rb") as file:
        return Blob(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


def partial_name() -> str:
    return f".{uuid.uuid4().hex}.partial"


@contextmanager
def partial_file(folder: Path) -> Iterator[Path]:
    """A path to fill and then `publish`; removed if that doesn't happen."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / partial_name()
    try:
        yield path
    finally:
        with suppress(OSError):
            path.unlink()


def publish(partial: Path, target: Path) -> None:
    """Rename durably: after a power cut, `target` is whole if anything written later is."""
    _sync(partial)
    partial.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class FolderStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def __str__(self) -> str:
        return str(self.folder)

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def check_writable(self) -> None:
        with partial_file(self.folder) as probe:
            probe.touch()

    def put(self, source: Path) -> Blob:
        with partial_file(self.folder) as partial:
            shutil.copyfile(source, partial)
            return self.adopt(partial)

    def adopt(self, partial: Path) -> Blob:
        blob = measure_file(partial)
        partial.chmod(partial.stat().st_mode & 0o444)
        publish(partial, self.path(blob))
        return blob

    def touch(self, name: str) -> None:
        with partial_file(self.folder) as partial:
            partial.touch()
            publish(partial, self.folder / name)

    def holds(self, blob: Blob) -> bool:
        return self.path(blob).is_file()

    def measure(self, blob: Blob) -> Blob | None:
        try:
            return measure_file(self.path(blob))
        except FileNotFoundError:
            return None

    def fetch(self, blob: Blob) -> Path | None:
        return self.path(blob) if self.measure(blob) == blob else None

    def entries(self) -> list[StoredBlob]:
        found = []
        # Not glob(), which takes a folder that it may not read for an empty one.
        for path in self.folder.iterdir() if self.folder.exists() else ():
            with suppress(FileNotFoundError):  # a partial file that has just been published
                facts = path.stat()
                found.append(
                    StoredBlob(path.name, facts.st_size, datetime.fromtimestamp(facts.st_mtime, UTC))
                )
        return found

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
