"""Resizing only as much of an image as a crop shows."""

from itertools import product

from PIL import Image

Box = tuple[int, int, int, int]  # left, top, right, bottom
Size = tuple[int, int]  # width, height


def resize_and_crop(
    image: Image.Image,
    extent: tuple[float, float],
    size: Size,
    resampling: Image.Resampling,
    box: Box,
    *,
    exact: bool,
) -> Image.Image:
    """Give `image.resize(size, resampling, (0, 0, *extent)).crop(box)`, by cutting its sides first.

    Pillow rounds the edges of a source box to single precision, which moves a few samples by a level. So to
    be `exact`, a side is cut first only if its new length is a power of two, as 256 is.
    """
    (width, height), (left, top, right, bottom) = size, box

    def spans(first: int, end: int, length: int) -> list[tuple[int, int]]:
        return [(0, length)] if exact and length.bit_count() > 1 else [(first, end), (0, length)]

    x0, x1, y0, y1 = next(
        (x0, x1, y0, y1)
        for (x0, x1), (y0, y1) in product(spans(left, right, width), spans(top, bottom, height))
        if _downwards_first(image, (x1 - x0, y1 - y0)) == _downwards_first(image, size)
    )
    across, down = extent[0] / width, extent[1] / height
    source = (x0 * across, y0 * down, min(x1 * across, extent[0]), min(y1 * down, extent[1]))
    image = image.resize((x1 - x0, y1 - y0), resampling, source)
    return image if box == (x0, y0, x1, y1) else image.crop((left - x0, top - y0, right - x0, bottom - y0))


def _downwards_first(image: Image.Image, size: Size) -> bool:
    """Pillow's rule for the order of its two passes, between which it rounds."""
    return image.height - size[1] > max(0, 2 * (image.width - size[0]))
