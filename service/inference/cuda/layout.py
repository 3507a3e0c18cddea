"""Where pixels lie in device memory, and the table that tells the kernel which of them to read."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from cnnreg.service.inference import views
from cnnreg.service.inference.views import Ints

# A raster is a row of these. Its address is that of the top left pixel, so turning an image changes only its
# steps, and costs nothing. COLOURS is the address of its colour table, or zero. If its pixels have been
# converted already, and views need them as stored too, those lie TO_STORED bytes further on.
ADDRESS, ROW_STEP, COLUMN_STEP, HEIGHT, WIDTH, COLOURS, TO_STORED = range(COLUMNS := 7)
STEPS, SIZE = slice(ROW_STEP, HEIGHT), slice(HEIGHT, COLOURS)
# The kernel sees all of memory as one array, since images lie anywhere. An array can't start at address zero.
MEMORY_START, MEMORY_LENGTH = 4096, 2**56
# A decoded image: its raster, and whatever keeps its pixels and its colour table alive.
SOURCE = np.dtype([("raster", np.int64, COLUMNS), ("pixels", object), ("colours", object)])

# For each EXIF orientation, from 1: whether to transpose the stored image, then flip its rows and columns.
_TO_UPRIGHT = np.array(
    [(0, 0, 0), (0, 0, 1), (0, 1, 1), (0, 1, 0), (1, 0, 0), (1, 0, 1), (1, 1, 1), (1, 1, 0)]
)


def rasters_of(interfaces: Iterable[Mapping[str, Any] | None]) -> Ints:
    """From the array interfaces of interleaved RGB images. Anything else gives a row of zeros."""
    rows = []
    for each in interfaces:
        if each is None or (shape := each["shape"])[2] != 3:
            rows.append((0,) * COLUMNS)
        else:
            steps = each.get("strides") or (3 * shape[1], 3)
            rows.append((each["data"][0], steps[0], steps[1], shape[0], shape[1], 0, 0))
    return np.array(rows, np.int64)


def upright(rasters: Ints, orientations: Ints) -> Ints:
    if orientations.max() == 1:
        return rasters
    turns = _TO_UPRIGHT[orientations - 1]
    transposed = rasters[:, [ADDRESS, COLUMN_STEP, ROW_STEP, WIDTH, HEIGHT, COLOURS, TO_STORED]]
    rasters, flips = np.where(turns[:, :1], transposed, rasters), turns[:, 1:]
    rasters[:, ADDRESS] += (flips * rasters[:, STEPS] * (rasters[:, SIZE] - 1)).sum(axis=1)
    rasters[:, STEPS] *= 1 - 2 * flips
    return rasters


def last_pixels(rasters: Ints) -> Ints:
    """A view of each raster's bottom right pixel."""
    table = np.zeros((len(rasters), views.COLUMNS), np.int64)
    table[:, views.CANVAS], table[:, views.CORNER] = rasters[:, SIZE], rasters[:, SIZE] - 1
    table[:, views.SIZE] = 1
    return table


def kernel_table(rasters: Ints, view_table: Ints) -> Ints:
    """A row for each view: its raster up to COLOURS, then its own columns from MIRROR on."""
    table = np.concatenate([rasters[:, :TO_STORED], view_table[:, views.MIRROR :]], axis=1)
    if (as_stored := view_table[:, views.STYLE] & views.AS_STORED != 0).any():
        table[as_stored, ADDRESS] += rasters[as_stored, TO_STORED]
        table[as_stored, COLOURS] = 0
    return table
