"""S3 and stores like it. Credentials and the endpoint come from the usual AWS settings."""

import functools
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import batched
from typing import IO, Any

from botocore.exceptions import NoCredentialsError, ParamValidationError
from fsspec.asyn import sync
from s3fs import S3FileSystem

from cnnreg.errors import AccessError, CnnregError, InputError, NotFoundError
from cnnreg.images import MAX_BYTES
from cnnreg.images.limits import check_length
from cnnreg.registry.s3 import error_code
from cnnreg.service.batch.keys import etag, matching_keys
from cnnreg.service.batch.storage import (
    S3,
    Stat,
    Store,
    TooLongError,
    changed_while_read,
    describe,
    in_use,
    retrying,
)

LEASE_SECONDS = 10.0
_RACE_LOST = ("PreconditionFailed", "ConditionalRequestConflict")


class Bucket(Store):
    readers, files_per_read = 64, 1

    def __init__(self) -> None:
        settings = {"max_pool_connections": 2 * self.readers, "retries": {"total_max_attempts": 2}}
        self._s3 = S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=settings)
        self._s3.retries = 1  # `retrying` does the waiting

    @retrying
    def stat(self, path: str) -> Stat | None:
        if "/" in path.removeprefix(S3):
            with suppress(FileNotFoundError):
                found = self._call("head_object", path)
                return Stat(found["ContentLength"], etag(found))
        return None

    def is_folder(self, path: str) -> bool:
        options: dict[str, Any] = {"Prefix": _split(path + "/")[1], "MaxKeys": 1}
        while not (page := self._list(path, **options)).get("Contents") and page["IsTruncated"]:
            options["ContinuationToken"] = page["NextContinuationToken"]  # a page may be empty but not last
        return bool(page.get("Contents"))

    def walk(self, folder: str, depth: int | None = None) -> Iterator[tuple[str, Stat | None]]:
        return self.search(folder, "*" if depth == 1 else "**")

    def search(self, folder: str, pattern: str) -> Iterator[tuple[str, Stat | None]]:
        return matching_keys(functools.partial(self._list, folder), _split(folder + "/")[1], pattern)

    @retrying
    def _list(self, path: str, /, **options: Any) -> Any:
        return self._call("list_objects_v2", path, **options)

    @retrying
    def read_image(self, path: str, longest: int = MAX_BYTES) -> tuple[bytes | InputError, str | None]:
        try:
            found = self._call("get_object", path, longest=min(longest, MAX_BYTES))
        except FileNotFoundError:
            return InputError("there is no such object"), None
        except InputError as error:
            return error, None
        try:
            check_length(found["ContentLength"])
        except InputError as error:
            return error, etag(found)
        if found["Body"] is None:
            raise TooLongError
        return found["Body"], etag(found)

    @retrying
    def read_range(self, path: str, stat: Stat, start: int, size: int) -> bytes:
        found = self._call("get_object", path, Range=f"bytes={start}-{min(start + size, stat.size) - 1}")
        if etag(found) != stat.stamp:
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
    def write(self, path: str, content: bytes) -> None:
        self._call("put_object", path, Body=content)

    @contextmanager
    def writing(self, path: str) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile() as file:
            yield file
            file.flush()
            self._upload(path, file.name)

    @retrying
    def _upload(self, path: str, local: str) -> None:
        self._s3.put_file(local, path, max_concurrency=2)

    @retrying
    def move(self, path: str, target: str) -> None:
        self._s3.cp_file(path, target)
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
        answer = self._s3.call_s3("delete_objects", Bucket=bucket, Delete={"Objects": doomed, "Quiet": True})
        for refusal in answer.get("Errors", ()):  # they come in a successful answer
            if refusal["Code"] == "AccessDenied":
                raise AccessError(
                    f"can't delete {S3}{bucket}/{refusal['Key']}; you need s3:DeleteObject there"
                )
            raise OSError(f"{refusal['Key']} was not deleted: {refusal['Code']}")

    @contextmanager
    def lock(self, path: str) -> Iterator[Callable[[], None]]:
        """A lease: its holder keeps rewriting it, and whoever sees it stand still may take it.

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
        """The lease that a dead job left, if any."""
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
            if error_code(error) not in _RACE_LOST:
                raise
            if not (self.read(path) or b"").startswith(holder):  # else it lost to its own resent request
                raise in_use(path) from None

    def _call(self, method: str, path: str, longest: float = float("inf"), **options: Any) -> Any:
        """One request and its body. s3fs's own calls list whole prefixes, and ask twice for an object."""
        bucket, key = _split(path)
        if "Prefix" not in options:
            options["Key"] = key

        try:
            answer = self._s3.call_s3(method, Bucket=bucket, **options)
            if body := answer.get("Body"):
                answer["Body"] = sync(self._s3.loop, _content, body, answer["ContentLength"] <= longest)
            return answer
        except ParamValidationError:
            raise InputError(f"{path} is not the address of an object") from None
        except (OSError, NoCredentialsError) as error:
            if error_code(error) == "NoSuchBucket":
                raise NotFoundError(f"there is no bucket {bucket}") from None
            if error_code(error) == "InvalidObjectState":
                raise InputError("the object is archived; restore it first") from None
            if isinstance(error, PermissionError | NoCredentialsError):
                advice = "check your AWS credentials"
                if method in ("get_object", "head_object") and error_code(error) in ("AccessDenied", "403"):
                    advice += (
                        ", and that they have s3:ListBucket, without which a missing object is refused too"
                    )
                raise AccessError(f"can't use {path}: {describe(error)}; {advice}") from None
            raise


async def _content(body: Any, wanted: bool) -> bytes | None:
    try:
        return await body.read() if wanted else None
    finally:
        body.close()


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = path.removeprefix(S3).partition("/")
    return bucket, key
