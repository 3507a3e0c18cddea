"""Choosing the store that a path is in."""

import functools

from cnnreg.errors import InputError, UsageError
from cnnreg.service.batch.disk import Disk
from cnnreg.service.batch.storage import S3, Store

_DISK = Disk()


def store_for(path: str) -> Store:
    if path.startswith("/"):
        return _DISK
    if path.startswith(S3):
        return _bucket()
    raise InputError("only paths and s3:// addresses can be read")


@functools.cache
def _bucket() -> Store:
    try:
        from cnnreg.service.batch.bucket import Bucket
    except ModuleNotFoundError:
        raise UsageError("s3:// addresses need s3fs: pip install 'cnnreg[s3]'") from None
    return Bucket()
