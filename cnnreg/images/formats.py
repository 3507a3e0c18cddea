"""The decoders that are enabled, and what their failures mean."""

import functools
import importlib
import io
import math
import re
import zlib
from collections.abc import Callable

from PIL import ImageFile

from cnnreg.errors import InputError
from cnnreg.images.limits import MAX_HEADER_JUNK
from cnnreg.images.memory import can_allocate, out_of_memory

JPEG_START = b"\xff\xd8\xff"
ENDLESS_HEADER = "its header doesn't end"

# The other formats: how its files begin, and their Pillow reader. Each is imported when its first file comes.
_FORMATS = {
    "PNG": (rb"\x89PNG\r\n\x1a\n", "PIL.PngImagePlugin.PngImageFile"),
    "WebP": (rb"RIFF....WEBP", "PIL.WebPImagePlugin.WebPImageFile"),
    "AVIF": (rb"....ftyp(....){0,8}avi[fs]", "PIL.AvifImagePlugin.AvifImageFile"),
    "HEIC": (rb"....ftyp(he[iv][cxms]|m[is]f1)", "pillow_heif.HeifImageFile"),
    "TIFF": (rb"II[*+]\0|MM\0[*+]", "cnnreg.images.tiff.Tiff"),
    "BMP": (rb"BM.{13}\0\0\0", "PIL.BmpImagePlugin.BmpImageFile"),
    "GIF": (rb"GIF8[79]a", "PIL.GifImagePlugin.GifImageFile"),
}
_SIGNATURES = {name: re.compile(signature, re.DOTALL) for name, (signature, _) in _FORMATS.items()}
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"  # the whole chunk: its length, name and checksum
_MOST_LAST_CHUNKS = 100  # kept of a PNG without that chunk, from its last pixels on; editors write a few
_OUT_OF_DATA = re.compile("truncated|end of file|not enough image data", re.IGNORECASE)


class _RationedFile(io.BytesIO):
    """Pillow steps over junk in a header byte by byte, which could hold the interpreter for many seconds."""

    reads_left: float = MAX_HEADER_JUNK

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise OSError(ENDLESS_HEADER)
        return super().read(size)


def identify(data: bytes) -> str:
    """The format of a file that is not a JPEG."""
    for name, signature in _SIGNATURES.items():
        if signature.match(data):
            return name
    raise InputError(f"not an image in a supported format (JPEG, {', '.join(_FORMATS)})")


def open_file(format: str, data: bytes) -> ImageFile.ImageFile:
    """Parse the header. Unlike `Image.open`, this tries no other decoder and keeps the cause of a failure."""
    if format == "PNG" and data.rfind(_PNG_END[:8]) < 0:
        data = _closed(data)
    if len(data) <= MAX_HEADER_JUNK:
        return _reader(format)(io.BytesIO(data))
    file = _RationedFile(data)
    image = _reader(format)(file)
    file.reads_left = math.inf
    return image


def _closed(png: bytes) -> bytes:
    """A PNG that lacks only its end chunk, with that chunk. Decoding tells whether its pixels are whole."""
    end = start = png.rfind(b"IDAT") - 4
    for _ in range(_MOST_LAST_CHUNKS):  # text or an orientation may follow the pixels
        checksum = end + 8 + int.from_bytes(png[end : end + 4])
        if start < 0 or zlib.crc32(png[end + 4 : checksum]).to_bytes(4) != png[checksum : checksum + 4]:
            break
        end = checksum + 4
    if end == start:
        raise truncated("PNG")
    return png[:end] + _PNG_END


@functools.cache
def _reader(format: str) -> Callable[[io.BytesIO], ImageFile.ImageFile]:
    module, _, name = _FORMATS[format][1].rpartition(".")
    reader: type[ImageFile.ImageFile] = getattr(importlib.import_module(module), name)
    return reader


def truncated(format: str) -> InputError:
    return InputError(f"the {format} file is truncated; copy or download it again")


def corrupt(format: str, cause: object) -> InputError:
    return InputError(
        f"the {format} file is corrupt or of an unsupported kind: {' '.join(str(cause).split())}"
    )


def explain(format: str, data: bytes, error: Exception, needed: int) -> InputError:
    """Word the failure of a decoder that `needed` so many bytes. It may be nearly any kind of exception."""
    if isinstance(error, InputError):
        return error
    if isinstance(error, MemoryError) or not can_allocate(needed):  # most decoders report it as damage
        return out_of_memory()
    if _OUT_OF_DATA.search(str(error)) or _declared_length(format, data) > len(data):
        return truncated(format)
    return corrupt(format, str(error) or type(error).__name__)


def _declared_length(format: str, data: bytes) -> int:
    """How long the container says that it is, at least. Its decoder's errors don't always tell."""
    if format == "WebP":
        return 8 + int.from_bytes(data[4:8], "little")
    if format == "TIFF":  # many writers put the directory last
        directory = data[8:16] if b"+" in data[2:4] else data[4:8]  # BigTIFF's offsets are wider
        return 2 + int.from_bytes(directory, "little" if data.startswith(b"II") else "big")
    if format in ("AVIF", "HEIC"):
        box = data.find(b"mdat") - 4
        return box + int.from_bytes(data[box : box + 4]) if box >= 0 else len(data) + 1
    if format == "GIF" and not data.endswith(b";"):  # its closing byte
        return len(data) + 1
    return 0
