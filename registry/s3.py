"""Files named by their SHA-256, on S3, behind a local cache."""

import os
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import platformdirs

from cnnreg.registry.blobs import RETRIES, BlobStore, FolderStore, as_outage, measure_file
from cnnreg.registry.manifest import Blob
from cnnreg.registry.schema import now
from cnnreg.storage.atomic import partial_file, partial_name
from cnnreg.storage.bucket import Bucket

CACHE_KEEPS = timedelta(days=30)  # after a file's last use


class S3Store(BlobStore):
    """Blobs under a prefix of a bucket."""

    def __init__(self, url: str) -> None:
        self._bucket = Bucket(RETRIES)
        self._cache = FolderStore(platformdirs.user_cache_path("cnnreg") / "blobs")
        super().__init__(self._bucket, url)

    @as_outage()
    def put(self, source: Path) -> Blob:
        # Through the cache, so that what is uploaded is what was hashed.
        blob = self._cache.put(source)
        # And under another name, as SeaweedFS stores an empty object for an upload that is cut short.
        partial = partial_name()
        self._bucket.upload(f"{self}/{partial}", self._cache.path(blob))
        self._bucket.copy(f"{self}/{partial}", f"{self}/{blob.sha256}")
        self._discard(partial)
        self._trim_cache()
        return blob

    def measure(self, blob: Blob) -> Blob | None:
        with partial_file(self._cache.folder) as partial:
            return measure_file(partial) if self._download(blob, partial) else None

    def fetch(self, blob: Blob) -> Path | None:
        if cached := self._cache.fetch(blob):
            with suppress(PermissionError):
                os.utime(cached)
            return cached
        self._trim_cache()
        with partial_file(self._cache.folder) as partial:
            if self._download(blob, partial) and self._cache.adopt(partial) == blob:
                return self._cache.path(blob)
        return None

    @as_outage()
    def _download(self, blob: Blob, target: Path) -> bool:
        with target.open("wb") as file:
            return self._bucket.download(f"{self}/{blob.sha256}", file)

    def _trim_cache(self) -> None:
        self._cache.remove(
            entry.name for entry in self._cache.entries() if entry.written < now() - CACHE_KEEPS
        )
