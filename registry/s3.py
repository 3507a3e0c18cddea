"""Files named by their SHA-256, on S3, behind a local cache."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import platformdirs

from cnnreg.errors import UnavailableError, UsageError
from cnnreg.registry.blobs import FolderStore, StoredBlob, measure_file, partial_file, partial_name
from cnnreg.registry.manifest import Blob
from cnnreg.registry.schema import now

try:
    import aiohttp
    from botocore.exceptions import BotoCoreError, ClientError
    from s3fs import S3FileSystem
    from s3fs.core import S3_RETRYABLE_ERRORS
except ImportError:
    raise UsageError("this registry keeps its files on S3: pip install 'cnnreg[s3]'") from None

CACHE_KEEPS = timedelta(days=30)  # after a file's last use
_FAULTS = (OSError, BotoCoreError, ClientError, aiohttp.ClientError, *S3_RETRYABLE_ERRORS)


class S3Store:
    """The endpoint and keys come from AWS's usual variables and files."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._cache = FolderStore(platformdirs.user_cache_path("cnnreg") / "blobs")

    def __str__(self) -> str:
        return self._url

    @contextmanager
    def _s3(self) -> Iterator[S3FileSystem]:
        try:
            yield S3FileSystem(
                use_listings_cache=False,
                default_block_size=16 * 2**20,
                max_concurrency=4,
                config_kwargs={"retries": {"total_max_attempts": 2}},
            )
        except _FAULTS as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            if error_code(error) == "NoSuchBucket":
                cause = "there is no such bucket; check AWS_ENDPOINT_URL and which account your keys are for"
            raise UnavailableError(f"can't use the registry's files in {self}: {cause}") from None

    def check_writable(self) -> None:
        probe = f"{self}/{partial_name()}"
        with self._s3() as s3:
            s3.pipe_file(probe, b"")
            _discard(s3, probe)

    def put(self, source: Path) -> Blob:
        # Through the cache, so that what is uploaded is what was hashed.
        blob = self._cache.put(source)
        # And under another name, as SeaweedFS stores an empty object for an upload that is cut short.
        partial = f"{self}/{partial_name()}"
        with self._s3() as s3:
            s3.put_file(str(self._cache.path(blob)), partial, chunksize=s3.default_block_size)
            s3.cp_file(partial, f"{self}/{blob.sha256}")
            _discard(s3, partial)
        self._trim_cache()
        return blob

    def touch(self, name: str) -> None:
        with self._s3() as s3:
            s3.pipe_file(f"{self}/{name}", b"")

    def holds(self, blob: Blob) -> bool:
        with self._s3() as s3:
            return bool(s3.exists(f"{self}/{blob.sha256}"))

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

    def _download(self, blob: Blob, target: Path) -> bool:
        with self._s3() as s3, _unless_missing():
            # In one stream: s3fs resumes that if it is cut, but not a download in parallel parts.
            s3.get_file(f"{self}/{blob.sha256}", str(target), max_concurrency=1)
            return True
        return False

    def _trim_cache(self) -> None:
        self._cache.remove(
            entry.name for entry in self._cache.entries() if entry.written < now() - CACHE_KEEPS
        )

    def entries(self) -> list[StoredBlob]:
        with self._s3() as s3, _unless_missing():
            files = [found for found in s3.ls(self._url, detail=True) if found["type"] == "file"]
            return [
                StoredBlob(file["name"].rpartition("/")[2], file["size"], file["LastModified"])
                for file in files
            ]
        return []

    def remove(self, names: Iterable[str]) -> None:
        with self._s3() as s3:
            for name in names:  # one by one, as the bulk call hides refusals
                s3.rm_file(f"{self}/{name}")


def error_code(error: BaseException) -> str | None:
    """S3's own name for a fault that s3fs has turned into an `OSError`."""
    response = getattr(error.__cause__, "response", None)
    return response["Error"].get("Code") if response else None


@contextmanager
def _unless_missing() -> Iterator[None]:
    """Suppress the error for a missing object, but not for a missing bucket, which is of the same type."""
    try:
        yield
    except FileNotFoundError as error:
        if error_code(error) == "NoSuchBucket":
            raise


def _discard(s3: S3FileSystem, partial: str) -> None:
    with suppress(PermissionError):  # a writer needs no right to delete; gc will
        s3.rm_file(partial)
