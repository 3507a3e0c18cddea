"""Reads requests' bodies, and bounds the memory that they take while they arrive."""

import asyncio
import time
import zlib
from collections.abc import Mapping

from starlette.types import Receive

from cnnreg.errors import OverloadedError, UsageError
from cnnreg.limits import MAX_REQUEST_BYTES
from cnnreg.service.http.errors import StalledError, TooLargeError
from cnnreg.service.requests.admission import FULL
from cnnreg.service.requests.gateway import Gateway

MAX_BODY_BYTES = MAX_REQUEST_BYTES + 2**20  # with room for the headers of multipart files
# Arriving and queued together. A queued byte has a copy in shared memory, so this keeps to about 1 GiB.
MAX_HELD_BYTES = 3 * MAX_BODY_BYTES
STALL_SECONDS = 30.0
_INFLATE_BYTES = 2**20  # at a time, between which other calls go on
_TOO_LARGE = f"a request takes at most {MAX_REQUEST_BYTES // 2**20} MiB; send fewer or smaller images"


class _Upload:
    def __init__(self, timeout: asyncio.Timeout) -> None:
        self.chunks, self.size, self.refused = list[bytes](), 0, False
        self.timeout, self.renewed = timeout, time.monotonic()


class BodyReader:
    """Reads bodies. When memory is short it refuses the largest, so slow, large ones keep no others out."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._uploads, self._bytes = gateway, set[_Upload](), 0

    async def read(self, headers: Mapping[bytes, bytes], receive: Receive) -> bytes:
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            raise TooLargeError(_TOO_LARGE)
        upload = _Upload(asyncio.timeout(STALL_SECONDS))
        try:
            async with upload.timeout:
                self._uploads.add(upload)
                if (encoding := headers.get(b"content-encoding", b"identity").lower()) == b"identity":
                    await self._receive(upload, receive)
                else:
                    await self._inflate(upload, receive, encoding)
            return b"".join(upload.chunks)
        except TimeoutError:
            if upload.refused:
                raise OverloadedError(FULL.format("too many bytes are arriving")) from None
            raise StalledError(f"the request's body stopped arriving for {STALL_SECONDS:g} seconds") from None
        finally:
            self._release(upload)

    async def _receive(self, upload: _Upload, receive: Receive) -> None:
        more = True
        while more:
            chunk, more = await _next_chunk(receive)
            self._add(upload, chunk)

    async def _inflate(self, upload: _Upload, receive: Receive, encoding: bytes) -> None:
        if encoding not in (b"gzip", b"deflate"):
            raise UsageError("a body's Content-Encoding may be gzip or deflate")
        inflater, data, more = zlib.decompressobj(32 + zlib.MAX_WBITS), b"", True  # 32: either header
        try:
            while not inflater.eof:
                if chunk := inflater.decompress(data, _INFLATE_BYTES):
                    self._add(upload, chunk)
                    data = inflater.unconsumed_tail
                    await asyncio.sleep(0)
                elif more and not inflater.eof:
                    data, more = await _next_chunk(receive)
                elif not inflater.eof:
                    raise zlib.error("it ends early")
        except zlib.error as error:
            raise UsageError(f"the body is not {encoding.decode()} data: {error}") from error

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        if upload.refused:
            raise TimeoutError
        upload.chunks.append(chunk)
        upload.size, self._bytes = upload.size + len(chunk), self._bytes + len(chunk)
        if upload.size > MAX_BODY_BYTES:
            raise TooLargeError(_TOO_LARGE)
        if self._bytes + self._gateway.bytes > MAX_HELD_BYTES:
            largest = max(self._uploads, key=lambda each: each.size)
            largest.refused = True
            self._release(largest)
            if largest is upload:
                raise TimeoutError
            if not largest.timeout.expired():
                largest.timeout.reschedule(0)
        if (now := time.monotonic()) > upload.renewed + 1:
            upload.renewed = now
            upload.timeout.reschedule(asyncio.get_running_loop().time() + STALL_SECONDS)

    def _release(self, upload: _Upload) -> None:
        self._uploads.discard(upload)
        self._bytes, upload.size = self._bytes - upload.size, 0
        upload.chunks.clear()


async def _next_chunk(receive: Receive) -> tuple[bytes, bool]:
    """What has arrived, and whether more follows."""
    message = await receive()
    if message["type"] == "http.disconnect":
        raise asyncio.CancelledError
    return message["body"], message["more_body"]
