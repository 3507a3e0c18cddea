"""Files on disks and in S3 buckets, for the registry and for batch scoring."""

import functools
import os
import posixpath

from cnnreg.errors import InputError, UsageError
from cnnreg.storage.disk import Disk
from cnnreg.storage.store import S3, Stat, Store, describe

__all__ = ["S3", "Stat", "Store", "describe", "locate", "store_for"]

_DISK = Disk()


def locate(typed: str) -> str:
    """Turn a path as a user typed it into one that means the same in every process."""
    if "://" not in typed:
        return os.path.abspath(os.path.expanduser(typed))  # noqa: PTH100, PTH111
    if not typed.startswith(S3):
        raise UsageError(f"{typed} is neither a path nor an s3:// address")
    return S3 + posixpath.normpath(typed.removeprefix(S3))


def store_for(path: str) -> Store:
    """Return the store that a located path is in."""
    if path.startswith("/"):
        return _DISK
    if path.startswith(S3):
        return _bucket()
    raise InputError("only paths and s3:// addresses can be read")


@functools.cache
def _bucket() -> Store:
    from cnnreg.storage.bucket import Bucket  # s3fs is optional, and slow to import

    return Bucket()
