"""Resizing only as much of an image as a crop shows, with no change to its pixels."""

from PIL import Image

Box = tuple[int, int, int, int]  # left, top, right, bottom
Size = tuple[int, int]  # width, height


def resize_and_crop(
    image: Image.Image, extent: tuple[float, float], size: Size, resampling: Image.Resampling, box: Box
) -> Image.Image:
    """Give exactly `image.resize(size, resampling, (0, 0, *extent)).crop(box)`.

    Pillow rounds the edges of a source box to single precision. So a side is cut before resizing only if
    its new length is a power of two, as the usual 256 is.
    """
    (width, height), (left, top, right, bottom) = size, box
    x0, x1 = (left, right) if width.bit_count() == 1 else (0, width)
    y0, y1 = (top, bottom) if height.bit_count() == 1 else (0, height)
    if _downwards_first(image, (x1 - x0, y1 - y0)) != _downwards_first(image, size):
        x0, y0, x1, y1 = 0, 0, width, height
    source = (
        extent[0] * x0 / width,
        extent[1] * y0 / height,
        extent[0] * x1 / width,
        extent[1] * y1 / height,
    )
    image = image.resize((x1 - x0, y1 - y0), resampling, source)
    return image if box == (x0, y0, x1, y1) else image.crop((left - x0, top - y0, right - x0, bottom - y0))


def _downwards_first(image: Image.Image, size: Size) -> bool:
    """Pillow's rule for the order of its two passes, between which it rounds."""
    return image.height - size[1] > max(0, 2 * (image.width - size[0]))
