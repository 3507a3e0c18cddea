"""Our limits in place of Pillow's, only while we read a file.

Pillow's settings and the warning filters belong to the whole process, and so to the host program. The
functions that consult them are wrapped instead, and behave as before for every other caller.
"""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

from PIL import Image, PngImagePlugin, TiffImagePlugin

from cnnreg.errors import InputError
from cnnreg.images.limits import MAX_BYTES, MAX_PIXELS, TOO_MANY_PIXELS

_LONGEST_METADATA = MAX_BYTES // 4  # editors' often passes Pillow's default, 1 MiB
_reading = ContextVar("reading", default=False)


@contextmanager
def our_limits() -> Iterator[None]:
    """Apply our limits to this thread's calls into Pillow."""
    token = _reading.set(True)
    try:
        yield
    finally:
        _reading.reset(token)


def _override(owner: object, name: str, ours: Callable[..., object]) -> None:
    def either(*arguments: Any, **options: Any) -> object:
        return (ours if _reading.get() else pillows)(*arguments, **options)

    if hasattr(owner, name):  # it is private; without it, Pillow's own setting applies
        pillows = getattr(owner, name)
        setattr(owner, name, either)


def _check_pixels(size: tuple[int, int], **_: object) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(f"the image is {TOO_MANY_PIXELS}")


def _inflate_metadata(compressed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    text = inflater.decompress(compressed, _LONGEST_METADATA)
    if inflater.unconsumed_tail:
        raise ValueError(f"a piece of its metadata is over {_LONGEST_METADATA >> 20} MiB")
    return text


_override(Image, "_decompression_bomb_check", _check_pixels)
_override(PngImagePlugin, "_safe_zlib_decompress", _inflate_metadata)
# Damaged EXIF beside sound pixels is common, and nothing that a user can act on.
_exif_warnings = vars(TiffImagePlugin)["warnings"] = SimpleNamespace(**vars(warnings))
_exif_warnings.warn = partial(warnings.warn, stacklevel=2)
_override(_exif_warnings, "warn", lambda *_, **__: None)
