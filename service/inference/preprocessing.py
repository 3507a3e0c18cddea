"""A version's preprocessing on a CPU, with Pillow: from a file or pixels to the views that a network sees."""

from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from cnnreg.images import Header, Picture, probe, read_image
from cnnreg.registry.manifest import Preprocessing
from cnnreg.service.inference import views
from cnnreg.service.inference.batches import Pixels
from cnnreg.service.inference.views import (
    AS_STORED,
    BICUBIC,
    DEFERRED,
    FILTERS,
    LANCZOS,
    MIRROR,
    SIZE,
    WINDOW_ON_CANVAS,
    Size,
)

Content = bytes | Header | Pixels  # a file, or upright RGB pixels


class Canvases(dict[tuple[int, ...], Pixels]):
    """One image, upright, by the height, width and style of each canvas. Raises InputError.

    A canvas that is `DEFERRED` is resized when it is first asked for, so the decoded image is kept for it.
    Where a window's top, left, height and width follow the style, only that part of the canvas is made.
    """

    def __init__(self, content: Content, canvases: Iterable[Sequence[int]]) -> None:
        wanted = set(map(tuple, canvases))
        colours = {style & AS_STORED for _, _, style, *_ in wanted}
        self._decoded = {each: _decode(content, wanted, as_stored=bool(each)) for each in colours}
        immediate = [canvas for canvas in wanted if not canvas[2] & DEFERRED]
        for canvas in immediate:
            self.__missing__(canvas)
        if len(immediate) == len(wanted):
            self._decoded.clear()

    def __missing__(self, canvas: tuple[int, ...]) -> Pixels:
        height, width, style, *window = canvas
        decoded, resampling = self._decoded[style & AS_STORED], resampling_of(style)
        top, left, tall, wide = window or (0, 0, height, width)
        top, left, bottom, right = max(top, 0), max(left, 0), min(top + tall, height), min(left + wide, width)
        if isinstance(decoded, np.ndarray):
            if decoded.shape[:2] != (height, width):
                decoded = np.asarray(Image.fromarray(decoded).resize((width, height), resampling))
            pixels = decoded[top:bottom, left:right]
        elif (bottom - top, right - left) == (height, width):
            pixels = decoded.resized(width, height, resampling)
        else:
            # Only the wide filters are slow enough to be worth a rounding, and `stored` rules out even that.
            exact = bool(style & AS_STORED or not style & (BICUBIC | LANCZOS))
            pixels = decoded.cropped(width, height, resampling, (left, top, right, bottom), exact=exact)
        return self.setdefault(canvas, pixels)

    def cut(self, view: Sequence[int], pixels: Pixels) -> None:
        """Write a view into `pixels`. `view` is its row of a view table, from MIRROR on."""
        mirror, *canvas, top, left, height, width = view
        if (window := self.get(tuple(view[1:]))) is None:
            window = self[tuple(canvas)][max(top, 0) : top + height, max(left, 0) : left + width]
        if mirror:
            pixels = pixels[:, ::-1]
        if window.shape != pixels.shape:
            pixels[...] = views.fill_of(canvas[-1])
            pixels = pixels[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
        pixels[...] = window


def centre_input(content: Content, preprocessing: Preprocessing) -> Pixels:
    """The [height, width, 3] pixels that `center` gives a version's graph on a CPU. Raises InputError."""
    content = probe(content) if isinstance(content, bytes) else content
    (view,) = views.centre_crop(np.array([_size(content)]), preprocessing.resize, preprocessing)[0]
    view[views.STYLE] = views.style_of(preprocessing)
    pixels = np.empty((*view[SIZE], 3), np.uint8)
    Canvases(content, [view[WINDOW_ON_CANVAS].tolist()]).cut(view[MIRROR:].tolist(), pixels)
    return pixels


def resampling_of(style: int) -> Image.Resampling:
    name = next((name for name, flag in FILTERS.items() if style & flag), "bilinear")
    return Image.Resampling[name.upper()]


def _size(content: Header | Pixels) -> Size:
    return Size(content.height, content.width) if isinstance(content, Header) else Size(*content.shape[:2])


def _decode(content: Content, canvases: Iterable[Sequence[int]], *, as_stored: bool) -> Picture | Pixels:
    if isinstance(content, np.ndarray):
        return content
    header = probe(content) if isinstance(content, bytes) else content
    short = min(header.height, header.width)
    # A squashed canvas may need more detail along one side than its short side tells. The decoder keeps
    # twice the scale, so three quarters still leave a margin, and let a slight stretch pass.
    scales = (
        max(min(height, width), 3 * short * max(height / header.height, width / header.width) // 4)
        for height, width, *_ in canvases
    )
    return read_image(header, int(max(scales)), as_stored=as_stored)
