"""From a file's pixel format and colour space to 8-bit sRGB."""

import functools
import io
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from cnnreg.errors import InputError

Conversion = Callable[[Image.Image], Image.Image]

_LARGEST_CACHED_PROFILE = 4 * 2**20
_WHITE_IS_ZERO, _SIGNED = 0, 2  # values of TIFF tags
# The many profiles that call themselves sRGB differ from each other by this many levels.
_SRGB_TOLERANCE = 3


def flatten(image: Image.Image, *, on_white: bool = True) -> Image.Image:
    """The picture as opaque 8-bit L, RGB or CMYK, still in its own colour space.

    Without `on_white`, transparent pixels show the colours that are stored under them.
    """
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith(("F", "I")) or _SIGNED in tags.get(ExifTags.Base.SampleFormat, ()):
        image = _grey_to_8_bits(image, tags)
    base = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        layer = image if image.mode == base + "A" else image.convert(base + "A")
        if not on_white:
            return layer.convert(base)
        image = Image.new(base, image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode in ("L", "RGB", "CMYK") else image.convert(base)


def _grey_to_8_bits(image: Image.Image, tags: Mapping[int, Any]) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns such pictures white."""
    samples = np.asarray(image)
    if image.mode.startswith("I;16"):
        bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        grey = (samples >> (bits - 8)).astype(np.uint8)
    elif image.mode == "F" and samples.min() >= 0 and samples.max() <= 1:
        grey = (samples * 255 + 0.5).astype(np.uint8)
    else:
        raise InputError(
            "the image has signed, 32-bit or floating-point samples with no known white level; "
            "save it with 8 or 16 unsigned bits"
        )
    if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        grey = ~grey
    if "transparency" in image.info:
        grey[samples == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def to_srgb(profile: object, mode: str) -> Conversion | None:
    """The conversion from an ICC profile. None if that is absent, sRGB, broken or for another mode."""
    if not profile or not isinstance(profile, bytes):
        return None
    build = _conversion if len(profile) <= _LARGEST_CACHED_PROFILE else _conversion.__wrapped__
    return build(profile, mode)


@functools.lru_cache(maxsize=32)
def _conversion(profile: bytes, mode: str) -> Conversion | None:
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    return None if mode != "CMYK" and _changes_nothing(transform.apply, mode) else transform.apply


def _changes_nothing(convert: Conversion, mode: str) -> bool:
    levels = np.array([list(itertools.product(range(0, 256, 51), repeat=3))], np.uint8)
    chart = Image.fromarray(levels).convert(mode)
    change = np.asarray(convert(chart), np.int16) - np.asarray(chart.convert("RGB"))
    return bool(np.abs(change).max() <= _SRGB_TOLERANCE)
