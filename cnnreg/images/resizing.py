"""Resizing only as much of an image as a crop shows."""

import math

from PIL import Image

Box = tuple[int, int, int, int]  # left, top, right, bottom

_WIDEST_SUPPORT = 3  # pixels on each side, of Lanczos
_MOST_PIXELS = 1_000_000  # the rows are copied, which would double a large image's memory


def resize_and_crop(
    image: Image.Image, size: tuple[int, int], resampling: Image.Resampling, box: Box
) -> Image.Image:
    """Give exactly `image.resize(size, resampling).crop(box)`, but spare each pass what the next won't read.

    `resize` has a box of its own, but rounds it to single precision, which changes some pixels.
    """
    (width, height), (left, top, right, bottom) = size, box
    downwards_first = image.height - height > max(0, 2 * (image.width - width))  # by Pillow's rule
    if downwards_first or image.width * image.height > _MOST_PIXELS:
        return image.resize(size, resampling).crop(box)
    zoom = image.height / height
    reach = _WIDEST_SUPPORT * max(zoom, 1)
    first, end = max(0, int(top * zoom - reach)), min(image.height, math.ceil(bottom * zoom + reach))
    rows = image.crop((0, first, image.width, end)).resize((width, end - first), resampling)
    columns = rows.crop((left, -first, right, image.height - first))  # with blanks for the other rows
    return columns.resize((right - left, height), resampling).crop((0, top, right - left, bottom))
