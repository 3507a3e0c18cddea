"""S3 and stores like it. Credentials and the endpoint come from the usual AWS settings."""

import functools
import math
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path
from typing import IO, Any

from fsspec.asyn import sync

from cnnreg.errors import AccessError, CnnregError, InputError, NotFoundError, UsageError
from cnnreg.storage.globs import matching_keys
from cnnreg.storage.store import S3, Entry, Stat, Store, changed_while_read, describe, in_use, retrying

try:
    from botocore.exceptions import NoCredentialsError, ParamValidationError
    from s3fs.core import MAX_UPLOAD_PARTS, S3FileSystem
except ImportError:
    raise UsageError("s3:// addresses need s3fs: pip install 'cnnreg[s3]'") from None

LEASE_SECONDS = 10.0  # that a job waits before it takes over from a dead one
_PART_BYTES = 16 * 2**20  # of an upload, which holds four in memory
_RACE_LOST = ("PreconditionFailed", "ConditionalRequestConflict")


@functools.cache
def _client(_pid: int) -> S3FileSystem:
    """Make a process's one client. A forked child can't use its parent's."""
    # botocore's second attempt saves an upload from starting again for one failed part.
    settings = {"max_pool_connections": 2 * Bucket.readers, "retries": {"total_max_attempts": 2}}
    client = S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=settings)
    client.retries = 1  # `retrying` does the waiting
    return client


class Bucket(Store):
    readers = 64  # threads, to hide each request's latency
    files_per_read = 1

    @retrying
    def stat(self, path: str) -> Stat | None:
        if "/" in path.removeprefix(S3):
            with suppress(FileNotFoundError):
                return _stat(self._call("head_object", path))
        return None

    def is_folder(self, path: str) -> bool:
        options: dict[str, Any] = {"Prefix": _split(path + "/")[1], "MaxKeys": 1}
        while not (page := self._list(path, **options)).get("Contents") and page["IsTruncated"]:
            options["ContinuationToken"] = page["NextContinuationToken"]  # a page may be empty but not last
        return bool(page.get("Contents"))

    def entries(self, folder: str) -> list[Entry]:
        return [Entry(name, each["Size"], each["LastModified"]) for name, each in self._matching(folder, "*")]

    def walk(self, folder: str, pattern: str = "**") -> Iterator[tuple[str, Stat | None]]:
        return ((name, _stat(each, "Size")) for name, each in self._matching(folder, pattern))

    def _matching(self, folder: str, pattern: str) -> Iterator[tuple[str, Any]]:
        return matching_keys(functools.partial(self._list, folder), _split(folder + "/")[1], pattern)

    @retrying
    def _list(self, path: str, /, **options: Any) -> Any:
        return self._call("list_objects_v2", path, **options)

    @retrying
    def read_within(self, path: str, longest: int) -> tuple[bytes | None, Stat]:
        try:
            found = self._call("get_object", path, longest=longest)
        except FileNotFoundError:
            raise InputError("there is no such object") from None
        return found["Body"], _stat(found)

    @retrying
    def read_range(self, path: str, stat: Stat, start: int, size: int) -> bytes:
        found = self._call("get_object", path, Range=f"bytes={start}-{min(start + size, stat.size) - 1}")
        if _stat(found).stamp != stat.stamp:
            raise changed_while_read(path)
        return bytes(found["Body"])

    def read(self, path: str) -> bytes | None:
        return self._get(path)[0]

    @retrying
    def _get(self, path: str) -> tuple[bytes | None, str | None]:
        with suppress(FileNotFoundError):
            found = self._call("get_object", path)
            return found["Body"], found["ETag"]
        return None, None

    @retrying
    def download(self, path: str, file: IO[bytes]) -> bool:
        """Copy an object into an empty file, and say whether it exists. A retry resumes where it was cut."""
        rest: dict[str, Any] = {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
        with suppress(FileNotFoundError):
            self._call("get_object", path, into=file, **rest)
            return True
        return False

    @retrying
    def write(self, path: str, content: bytes) -> None:
        self._call("put_object", path, Body=content)

    @contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile() as file:
            yield file
            file.flush()
            self.upload(path, Path(file.name))

    @retrying
    def upload(self, path: str, source: Path) -> None:
        """Store a local file, in parts if it is large."""
        part_bytes = max(_PART_BYTES, math.ceil(source.stat().st_size / MAX_UPLOAD_PARTS))
        with _s3(path) as s3:
            s3.put_file(str(source), path, chunksize=part_bytes, max_concurrency=4)

    @retrying
    def copy(self, path: str, target: str) -> None:
        with _s3(path) as s3:
            s3.cp_file(path, target)

    def move(self, path: str, target: str) -> None:
        self.copy(path, target)
        self.remove(path)

    @retrying
    def remove(self, path: str) -> None:
        self._call("delete_object", path)

    def remove_folder(self, path: str) -> None:
        for names in batched((name for name, _ in self.walk(path)), 1000, strict=False):
            self._remove_all(path, names)

    @retrying
    def _remove_all(self, path: str, names: Sequence[str]) -> None:
        bucket, prefix = _split(path + "/")
        doomed = [{"Key": prefix + name} for name in names]
        with _s3(path) as s3:
            answer = s3.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": doomed, "Quiet": True})
        for refusal in answer.get("Errors", ()):  # they come in a successful answer
            if refusal["Code"] == "AccessDenied":
                raise AccessError(
                    f"can't delete {S3}{bucket}/{refusal['Key']}; you need s3:DeleteObject there"
                )
            raise OSError(f"{refusal['Key']} was not deleted: {refusal['Code']}")

    @contextmanager
    def lock(self, path: str) -> Iterator[Callable[[], None]]:
        """Hold a lease: its holder keeps rewriting it, and whoever sees it stand still may take it.

        No two clocks are compared, and conditional writes settle every race.
        """
        holder, released, renewing = uuid.uuid4().hex.encode(), threading.Event(), threading.Lock()

        def renew() -> None:
            with renewing:
                self._claim(path, holder, abandoned=None)

        def keep() -> None:
            while not released.wait(LEASE_SECONDS / 5):
                with suppress(CnnregError):  # the job meets the same fault at its next check
                    renew()

        self._claim(path, holder, abandoned=self._await_silence(path))
        keeper = threading.Thread(target=keep, name="lease", daemon=True)
        keeper.start()
        try:
            yield renew
        finally:
            released.set()
            keeper.join()
            with suppress(CnnregError, OSError):  # one try: a lease that is left behind runs out
                if self._call("get_object", path)["Body"].startswith(holder):
                    self.remove(path)

    def _await_silence(self, path: str) -> bytes | None:
        """Watch the lease for its whole term, and return it if a dead job left it."""
        first, deadline = self.read(path), time.monotonic() + LEASE_SECONDS
        lease = first
        while lease is not None and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / 20)
            if (lease := self.read(path)) not in (first, None):
                raise in_use(path)
        return lease

    @retrying
    def _claim(self, path: str, holder: bytes, abandoned: bytes | None) -> None:
        lease, version = self._get(path)
        if lease is not None and lease != abandoned and not lease.startswith(holder):
            raise in_use(path)
        condition: dict[str, Any] = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        try:
            self._call("put_object", path, Body=holder + uuid.uuid4().hex.encode(), **condition)
        except OSError as error:
            if _error_code(error) not in _RACE_LOST:
                raise
            if not (self.read(path) or b"").startswith(holder):  # else it lost to its own resent request
                raise in_use(path) from None

    def _call(
        self, method: str, path: str, longest: float = math.inf, into: IO[bytes] | None = None, **options: Any
    ) -> Any:
        """Make one request and read its body. s3fs's calls list whole prefixes, and ask twice for objects."""
        bucket, key = _split(path)
        if "Prefix" not in options:
            options["Key"] = key
        with _s3(path, reading=method in ("get_object", "head_object")) as s3:
            answer = s3.call_s3(method, Bucket=bucket, **options)
            if body := answer.get("Body"):
                answer["Body"] = sync(s3.loop, _content, body, answer["ContentLength"] <= longest, into)
        return answer


@contextmanager
def _s3(path: str, reading: bool = False) -> Iterator[S3FileSystem]:
    """Give the client, and turn the refusals that no retry can mend into our errors."""
    try:
        yield _client(os.getpid())
    except ParamValidationError:
        raise InputError(f"{path} is not the address of an object") from None
    except (OSError, NoCredentialsError) as error:
        code = _error_code(error)
        if code == "NoSuchBucket":
            advice = "check AWS_ENDPOINT_URL and which account your keys are for"
            raise NotFoundError(f"there is no bucket {_split(path)[0]}; {advice}") from None
        if code == "InvalidObjectState":
            raise InputError("the object is archived; restore it first") from None
        if isinstance(error, PermissionError | NoCredentialsError):
            advice = "check your AWS credentials"
            if reading and code in ("AccessDenied", "403"):
                advice += ", and that they have s3:ListBucket, without which a missing object is refused too"
            raise AccessError(f"can't use {path}: {describe(error)}; {advice}") from None
        raise


def _error_code(error: BaseException) -> str | None:
    """Return S3's own name for a fault that s3fs has turned into an `OSError`."""
    response = getattr(error.__cause__, "response", None)
    return response["Error"].get("Code") if response else None


async def _content(body: Any, wanted: bool, into: IO[bytes] | None) -> bytes | None:
    """Return a body, or write it `into` a file as it arrives."""
    try:
        if into is None:
            return await body.read() if wanted else None
        async for chunk in body.iter_chunks(2**16):
            into.write(chunk)
        return None
    finally:
        body.close()


def _stat(found: Any, size: str = "ContentLength") -> Stat:
    return Stat(found[size], found["ETag"].strip('"'))


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = path.removeprefix(S3).partition("/")
    return bucket, key
