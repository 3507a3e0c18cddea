"""The images in a request's body: the whole of it, or each file of a multipart form."""

import asyncio
from typing import NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from cnnreg.errors import UsageError
from cnnreg.limits import MAX_REQUEST_IMAGES

_INLINE_BYTES = 2**22  # a larger form is split on a thread, so that other calls go on
_HOW = "send an image as the body (curl --data-binary @FILE), or several as a form's files (-F image=@FILE)"


class Images(NamedTuple):
    names: list[str]  # as the form gave them
    files: list[bytes]


async def images_in(body: bytes, content_type: bytes) -> Images:
    if not body:
        raise UsageError(f"the request has no body; {_HOW}")
    if not content_type.lower().startswith(b"multipart/"):
        return Images([""], [body])
    form = _Form(content_type)
    return await asyncio.to_thread(form.split, body) if len(body) > _INLINE_BYTES else form.split(body)


class _Form:
    """Splits a multipart form in memory. Starlette's parser would write large files to disk."""

    def __init__(self, content_type: bytes) -> None:
        self._boundary = parse_options_header(content_type)[1].get(b"boundary")
        self._images, self._complete = Images([], []), False
        self._field = self._value = self._disposition = b""
        self._pieces: list[bytes] = []

    def split(self, body: bytes) -> Images:
        if not self._boundary:
            raise UsageError("the Content-Type names no boundary; leave that header to your HTTP library")
        try:
            MultipartParser(
                self._boundary,
                {
                    "on_header_field": self._add_to_field,
                    "on_header_value": self._add_to_value,
                    "on_header_end": self._end_header,
                    "on_part_data": self._add_data,
                    "on_part_end": self._end_part,
                    "on_end": self._end,
                },
            ).write(body)
        except FormParserError as error:
            raise UsageError(f"the body is not a multipart form: {error}") from error
        if not self._complete:
            raise UsageError("the multipart form ends early")
        images, self._images = self._images, Images([], [])  # the parser's cycle would keep them
        return images

    def _add_to_field(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def _add_to_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._disposition = self._value
        self._field = self._value = b""

    def _add_data(self, data: bytes, start: int, end: int) -> None:
        self._pieces.append(data[start:end])

    def _end_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        if b"filename" not in options:
            name = options.get(b"name", b"").decode(errors="replace")
            raise UsageError(f"the form's {name[:100]!r} is not a file; put options in the query, and {_HOW}")
        if len(self._images.files) == MAX_REQUEST_IMAGES:
            raise UsageError(f"a request takes at most {MAX_REQUEST_IMAGES} images")
        self._images.names.append(options[b"filename"].decode(errors="replace"))
        self._images.files.append(b"".join(self._pieces))
        self._pieces, self._disposition = [], b""

    def _end(self) -> None:
        self._complete = True
