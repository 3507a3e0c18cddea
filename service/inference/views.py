"""View tables: which pixels of which images a network gets to see, as arithmetic on arrays of sizes.

A view is a row of integers. It is a window on the upright image after resizing it to a canvas. Where it
overhangs the canvas, it shows a fill colour.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cnnreg.registry.manifest import Preprocessing

Ints = NDArray[np.int64]

# The columns. A vote is one vector of scores: of a single crop, or of the tiles that make up a whole image.
IMAGE, VOTE, TILES, MIRROR, CANVAS_HEIGHT, CANVAS_WIDTH, STYLE, TOP, LEFT, HEIGHT, WIDTH = range(
    COLUMNS := 11
)
CANVAS, CORNER, SIZE = (slice(first, first + 2) for first in (CANVAS_HEIGHT, TOP, HEIGHT))
STYLED_CANVAS, WINDOW_ON_CANVAS = slice(CANVAS_HEIGHT, STYLE + 1), slice(CANVAS_HEIGHT, None)
# A style says how a canvas is made: these flags in its lowest byte, then the fill's red, green and blue.
# Only a reducer's list of canvases has DEFERRED, on those that most images are decided without.
BICUBIC, AS_STORED, DEFERRED, LANCZOS, NEAREST = 1, 2, 4, 8, 16
FILTERS = {"bilinear": 0, "bicubic": BICUBIC, "lanczos": LANCZOS, "nearest": NEAREST}

# Whole images are stretched to the nearest of these (long side, short side), which keeps input shapes few.
ASPECTS = np.array([(1, 1), (5, 4), (4, 3), (3, 2), (16, 9), (2, 1)])
OVERFEAT_SIDES = {245: 245, 281: 317, 317: 389, 389: 461, 425: 497, 461: 569}

# Where windows lie, as shares of the room that they have down and across.
_CENTRE_THEN_CORNERS = np.array([(0.5, 0.5), (0, 0), (1, 0), (0, 1), (1, 1)])
_CENTRE = _CENTRE_THEN_CORNERS[:1]
_GRID = np.array([(down / 4, across / 4) for down in range(5) for across in range(5)])
_ALONG = np.array([(0, 0), (0.5, 0.5), (1, 1)])

# From the images' [height, width], a scale and the preprocessing to views as [images, votes, COLUMNS].
Layout = Callable[[Ints, int, Preprocessing], Ints]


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


def style_of(steps: Preprocessing) -> int:
    flags = FILTERS[steps.interpolation] | AS_STORED * (steps.colours == "stored")
    return int.from_bytes([flags, *steps.fill], "little")


def fill_of(style: int) -> list[int]:
    return list(style.to_bytes(4, "little")[1:])


def uncropped(steps: Preprocessing) -> Preprocessing:
    """The same steps, but fitting the image straight to the crop's size."""
    return replace(steps, resize=steps.crop, resize_width=steps.crop_width)


def as_seen(sizes: Ints, steps: Preprocessing) -> Ints:
    """Sizes in the proportions in which a version sees the images."""
    return np.tile(steps.resize_size, (len(sizes), 1)) if steps.fit == "squash" else sizes


def fitted(sizes: Ints, steps: Preprocessing) -> Ints:
    """The canvases that a version's own crops are cut from."""
    if steps.fit == "squash":
        return as_seen(sizes, steps)
    box = np.array(steps.resize_size)
    if steps.size_rounding == "nearest":  # in timm's arithmetic, since a half may fall either way
        ratios = (sizes / box).max(axis=1) if steps.fit == "pad" else (sizes / box).min(axis=1)
        return np.asarray(np.rint(sizes / ratios[:, None]).clip(min=1), np.int64)
    if steps.fit == "crop" and steps.resize_width is None:
        return resized(sizes, steps.resize)
    return _to_box(sizes, box, np.minimum if steps.fit == "pad" else np.maximum).clip(min=1)


def whole(sizes: Ints) -> Ints:
    """Each image at its own size."""
    return _windows(sizes, sizes, _CENTRE)


def centre_crop(sizes: Ints, _scale: int, steps: Preprocessing) -> Ints:
    return _own_crops(sizes, steps, _CENTRE)


def five_crops(sizes: Ints, _scale: int, steps: Preprocessing) -> Ints:
    """The centre, then the corners."""
    return _own_crops(sizes, steps, _CENTRE_THEN_CORNERS)


def grid(sizes: Ints, scale: int, steps: Preprocessing) -> Ints:
    """VGG's regular grid of 5 × 5 crops."""
    return _windows(resized(sizes, scale), steps.crop, _GRID)


def squares(sizes: Ints, scale: int, steps: Preprocessing) -> Ints:
    """GoogLeNet's three squares along the image: five crops of each, and each shrunk to a crop."""
    crop = steps.crop
    crops = _windows(resized(sizes, scale), scale, _ALONG).repeat(5, axis=1)
    crops[..., CORNER] += np.rint((scale - crop) * np.tile(_CENTRE_THEN_CORNERS, (3, 1))).astype(int)
    crops[..., SIZE] = crop
    return np.concatenate([crops, _windows(resized(sizes, crop), crop, _ALONG)], axis=1)


def stretched(sizes: Ints, scale: int, _steps: Preprocessing) -> Ints:
    """The whole image at a usual aspect ratio. One longer than 2:1 has several tiles: see `split_tiles`."""
    aspects = sizes.max(axis=1) / sizes.min(axis=1)
    tiles = np.ceil(aspects / 2).astype(int)
    errors = np.abs(np.log(ASPECTS[:, 0] / ASPECTS[:, 1] * (tiles / aspects)[:, None]))
    lengths = (scale * ASPECTS[:, 0] // ASPECTS[:, 1])[errors.argmin(axis=1)]
    table = _windows(_oriented(sizes, scale, tiles * lengths), _oriented(sizes, scale, lengths), _ALONG[:1])
    table[:, 0, TILES] = tiles
    return table


def covering(sizes: Ints, scale: int, _steps: Preprocessing) -> Ints:
    """OverFeat's fixed input sizes: resize to cover one, long side to long side, and centre it."""
    window = _oriented(sizes, scale, np.full(len(sizes), OVERFEAT_SIDES[scale]))
    return _windows(_to_box(sizes, window, np.maximum), window, _CENTRE)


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


def _own_crops(sizes: Ints, steps: Preprocessing, places: NDArray[np.float64]) -> Ints:
    """Windows on the version's own canvas. The first is the centre, placed as its framework rounds."""
    canvases, crop = fitted(sizes, steps), np.array([steps.crop_size])
    table = _windows(canvases, crop, places)
    if steps.offset_rounding == "down":
        table[:, 0, CORNER] = (canvases - crop) // 2
    elif steps.fit == "pad":  # the odd pixel of padding goes after the image
        table[:, 0, CORNER] = np.where(canvases < crop, -((crop - canvases) // 2), table[:, 0, CORNER])
    return table


def _to_box(sizes: Ints, box: Ints, choose: np.ufunc) -> Ints:
    """In proportion, rounded down: `maximum` covers the box, and `minimum` lies within it."""
    return np.asarray(choose(*(sizes * box[..., [side]] // sizes[:, [side]] for side in (0, 1))))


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
