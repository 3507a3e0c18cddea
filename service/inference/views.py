"""View tables: which pixels of which images a network gets to see, as arithmetic on arrays of sizes.

A view is a row of integers. It is a window on the upright image after resizing it to a canvas.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

# The columns. A vote is one softmax: of a single crop, or of the tiles that make up a whole image.
IMAGE, VOTE, TILES, MIRROR, CANVAS_HEIGHT, CANVAS_WIDTH, TOP, LEFT, HEIGHT, WIDTH = range(COLUMNS := 10)
CANVAS, CORNER, SIZE = (slice(first, first + 2) for first in (CANVAS_HEIGHT, TOP, HEIGHT))

# Whole images are stretched to the nearest of these (long side, short side), which keeps input shapes few.
ASPECTS = np.array([(1, 1), (5, 4), (4, 3), (3, 2), (16, 9), (2, 1)])
OVERFEAT_SIDES = {245: 245, 281: 317, 317: 389, 389: 461, 425: 497, 461: 569}

# Where windows lie, as shares of the room that they have down and across.
_CENTRE_THEN_CORNERS = np.array([(0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1)])
_CENTRE = _CENTRE_THEN_CORNERS[:1]
_GRID = np.array([(down / 4, across / 4) for down in range(5) for across in range(5)])
_ALONG = np.array([(0, 0), (0.5, 0.5), (1, 1)])

# From the images' [height, width], a scale and the network's crop side to views as [images, votes, COLUMNS].
Layout = Callable[[Ints, int, int], Ints]


class Size(NamedTuple):
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    def with_short_side(self, side: int) -> Size:
        return Size(*resized(np.array([self]), side)[0].tolist())


def resized(sizes: Ints, short_side: int) -> Ints:
    return np.asarray(short_side * sizes // sizes.min(axis=1, keepdims=True))


def whole(sizes: Ints) -> Ints:
    """Each image at its own size."""
    return _windows(sizes, sizes, _CENTRE)


def centre(sizes: Ints, scale: int, crop: int) -> Ints:
    return _windows(resized(sizes, scale), crop, _CENTRE)


def five_crops(sizes: Ints, scale: int, crop: int) -> Ints:
    """The centre, then the corners."""
    return _windows(resized(sizes, scale), crop, _CENTRE_THEN_CORNERS)


def grid(sizes: Ints, scale: int, crop: int) -> Ints:
    """VGG's regular grid of 5 × 5 crops."""
    return _windows(resized(sizes, scale), crop, _GRID)


def squares(sizes: Ints, scale: int, crop: int) -> Ints:
    """GoogLeNet's three squares along the image: five crops of each, and each shrunk to a crop."""
    crops = _windows(resized(sizes, scale), scale, _ALONG).repeat(5, axis=1)
    crops[..., CORNER] += np.rint((scale - crop) * np.tile(_CENTRE_THEN_CORNERS, (3, 1))).astype(int)
    crops[..., SIZE] = crop
    return np.concatenate([crops, _windows(resized(sizes, crop), crop, _ALONG)], axis=1)


def stretched(sizes: Ints, scale: int, _crop: int) -> Ints:
    """The whole image at a usual aspect ratio. One longer than 2:1 has several tiles: see `split_tiles`."""
    aspects = sizes.max(axis=1) / sizes.min(axis=1)
    tiles = np.ceil(aspects / 2).astype(int)
    errors = np.abs(np.log(ASPECTS[:, 0] / ASPECTS[:, 1] * (tiles / aspects)[:, None]))
    lengths = (scale * ASPECTS[:, 0] // ASPECTS[:, 1])[errors.argmin(axis=1)]
    table = _windows(_oriented(sizes, scale, tiles * lengths), _oriented(sizes, scale, lengths), _ALONG[:1])
    table[:, 0, TILES] = tiles
    return table


def covering(sizes: Ints, scale: int, _crop: int) -> Ints:
    """OverFeat's fixed input sizes: resize to cover one, long side to long side, and centre it."""
    window = _oriented(sizes, scale, np.full(len(sizes), OVERFEAT_SIDES[scale]))
    by_height, by_width = (sizes * window[:, [side]] // sizes[:, [side]] for side in (0, 1))
    return _windows(np.maximum(by_height, by_width), window, _CENTRE)


def with_mirrors(table: Ints) -> Ints:
    """Add each vote's mirror image. Mirrored and plain alternate, so that any first few are a fair sample."""
    rest = np.arange(1, table.shape[1])
    mirror = np.concatenate([(0, 1), (rest + 1) % 2, rest % 2])
    table = table[:, np.concatenate([(0, 0), rest, rest])]
    table[..., MIRROR] = mirror
    table[..., LEFT] += mirror * (table[..., CANVAS_WIDTH] - table[..., WIDTH] - 2 * table[..., LEFT])
    return table


def split_tiles(views: Ints, *, overlap: bool = False) -> Ints:
    """Give each tile of a flat table its own row. With `overlap`, one more lies across each seam."""
    if views[:, TILES].max(initial=1) == 1:
        return views
    steps = 1 + overlap
    counts = steps * (views[:, TILES] - 1) + 1
    places = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    views = views.repeat(counts, axis=0)
    tiled = views[:, [TILES]] > 1
    along = places[:, None] * views[:, SIZE] // steps * (views[:, CANVAS] != views[:, SIZE])
    views[:, CORNER] = np.where(tiled, along, views[:, CORNER])
    return views


def _windows(canvases: Ints, size: Ints | int, places: NDArray[np.float64]) -> Ints:
    table = np.zeros((len(canvases), len(places), COLUMNS), np.int64)
    table[..., IMAGE], table[..., TILES] = np.arange(len(canvases))[:, None], 1
    table[..., CANVAS] = canvases[:, None]
    table[..., CORNER] = np.rint((canvases - size)[:, None] * places)
    table[..., SIZE] = size if isinstance(size, int) else size[:, None]
    return table


def _oriented(sizes: Ints, short: int, long: Ints) -> Ints:
    """Sizes with these sides that lie the same way as the images."""
    wide = sizes[:, 1] >= sizes[:, 0]
    return np.stack([np.where(wide, short, long), np.where(wide, long, short)], axis=1)
