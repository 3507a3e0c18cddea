"""Files named by their SHA-256."""

import hashlib
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cnnreg.errors import AccessError, InputError, NotFoundError, UnavailableError
from cnnreg.registry.manifest import Blob
from cnnreg.storage.atomic import partial_file, partial_name, publish
from cnnreg.storage.disk import Disk
from cnnreg.storage.store import Entry, Store

BLOB_NAME = re.compile(r"[0-9a-f]{64}")
RETRIES = 4  # of a request, in a few seconds: a writer holds the database's lock meanwhile


def measure_file(path: Path) -> Blob:
    """Compute a file's SHA-256 and size."""
    with path.open("rb") as file:
        return Blob(hashlib.file_digest(file, "sha256").hexdigest(), file.tell())


@contextmanager
def as_outage() -> Iterator[None]:
    """Raise the storage's refusals as outages, or a server's callers would blame their own token or model."""
    try:
        yield
    except (AccessError, InputError, NotFoundError) as error:
        raise UnavailableError(f"the registry's files are out of reach: {error}") from None


class BlobStore(ABC):
    """A folder of blobs or markers, on a disk or in a bucket."""

    def __init__(self, store: Store, location: str) -> None:
        self._store, self._location = store, location

    def __str__(self) -> str:
        return self._location

    @abstractmethod
    def put(self, source: Path) -> Blob:
        """Store a file whole or not at all. This replaces, and so repairs, an earlier copy."""

    @abstractmethod
    def measure(self, blob: Blob) -> Blob | None:
        """Hash what is really stored under this blob's name."""

    @abstractmethod
    def fetch(self, blob: Blob) -> Path | None:
        """Return a local file, unless the blob is missing or altered."""

    def check_writable(self) -> None:
        """Raise if no file could be stored."""
        self.touch(probe := partial_name())
        self._discard(probe)

    @as_outage()
    def touch(self, name: str) -> None:
        """Store an empty file."""
        self._store.write(f"{self}/{name}", b"")

    @as_outage()
    def holds(self, blob: Blob) -> bool:
        return self._store.stat(f"{self}/{blob.sha256}") is not None

    @as_outage()
    def entries(self) -> list[Entry]:
        return self._store.entries(str(self))

    @as_outage()
    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._store.remove(f"{self}/{name}")

    @as_outage()
    def _discard(self, partial: str) -> None:
        with suppress(AccessError):  # a writer needs no right to delete; gc will
            self._store.remove(f"{self}/{partial}")


class FolderStore(BlobStore):
    """Blobs in a local or mounted folder, which are used where they lie."""

    def __init__(self, folder: Path) -> None:
        super().__init__(Disk(RETRIES), str(folder))
        self.folder = folder

    def path(self, blob: Blob) -> Path:
        return self.folder / blob.sha256

    def put(self, source: Path) -> Blob:
        with partial_file(self.folder) as partial:
            shutil.copyfile(source, partial)
            return self.adopt(partial)

    def adopt(self, partial: Path) -> Blob:
        """Make a partial file in this folder a read-only blob."""
        blob = measure_file(partial)
        partial.chmod(partial.stat().st_mode & 0o444)
        publish(partial, self.path(blob))
        return blob

    def measure(self, blob: Blob) -> Blob | None:
        try:
            return measure_file(self.path(blob))
        except FileNotFoundError:
            return None

    def fetch(self, blob: Blob) -> Path | None:
        return self.path(blob) if self.measure(blob) == blob else None
