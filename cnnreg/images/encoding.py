"""Images that are already in memory, as bytes that `read_image` turns back into the same pixels."""

import io
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from cnnreg.errors import InputError
from cnnreg.images.colour import flatten
from cnnreg.images.limits import check_size
from cnnreg.images.orientation import stated_orientation


def encode_losslessly(image: Image.Image | NDArray[Any]) -> bytes:
    """Encode a Pillow image, with its profile and orientation, or an array of grey, RGB or RGBA pixels."""
    if not isinstance(image, Image.Image):
        image = _from_array(np.asarray(image))
    if 0 in image.size:
        raise InputError("the image has no pixels")
    check_size(*image.size)
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:  # of nearly any kind, and a bare assertion once its file is closed
        cause = str(error) or "its file is closed; load() it first, or give its path"
        raise InputError(f"the Pillow image can't be read: {cause}") from None
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = stated_orientation(image)
    flat, file = flatten(image), io.BytesIO()
    format = "TIFF" if flat.mode == "CMYK" else "PNG"
    flat.save(file, format, exif=exif, icc_profile=image.info.get("icc_profile"), compress_level=1)
    return file.getvalue()


def _from_array(pixels: NDArray[Any]) -> Image.Image:
    if pixels.dtype != np.uint8:
        raise InputError(f"an image array must be uint8, from 0 to 255, not {pixels.dtype}")
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[2] in (3, 4)):
        raise InputError(
            f"an image array must be [height, width] or [height, width, 1, 3 or 4], not {list(pixels.shape)}"
        )
    return Image.fromarray(pixels)
