"""Where pixels lie in device memory, and the table that tells the kernel which of them to read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnreg.service.inference.views import Size, View

# For each EXIF orientation: whether to transpose the stored image, then flip its rows, then its columns.
_TO_UPRIGHT = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


class Raster(NamedTuple):
    """RGB pixels. Turning an image changes only its steps, so it costs nothing."""

    address: int  # of the top left pixel
    row_step: int
    column_step: int
    height: int
    width: int
    owner: Any  # keeps the memory alive

    @classmethod
    def of(cls, interface: dict[str, Any], owner: Any) -> "Raster":
        """From the array interface of an interleaved image."""
        height, width, channels = interface["shape"]
        row_step, column_step, _ = interface.get("strides") or (width * channels, channels, 1)
        return cls(interface["data"][0], row_step, column_step, height, width, owner)

    @property
    def size(self) -> Size:
        return Size(self.height, self.width)

    @property
    def last_pixel(self) -> View:
        return View(self.size, self.height - 1, self.width - 1, Size(1, 1))

    def upright(self, orientation: int) -> "Raster":
        address, row_step, column_step, height, width, owner = self
        transpose, flip_rows, flip_columns = _TO_UPRIGHT[orientation]
        if transpose:
            height, width, row_step, column_step = width, height, column_step, row_step
        if flip_rows:
            address, row_step = address + (height - 1) * row_step, -row_step
        if flip_columns:
            address, column_step = address + (width - 1) * column_step, -column_step
        return Raster(address, row_step, column_step, height, width, owner)


def view_table(views: Sequence[tuple[Raster, View]]) -> tuple[int, int, NDArray[np.int64]]:
    """The start and length of a span of memory that holds all the rasters, and a row for each view.

    A row is: offset into the span, row step, column step, height, width; the canvas's height and width;
    the view's top, and its first column and direction on the canvas.
    """
    table = np.array(
        [(*raster[:5], *view.canvas, view.top, *_columns(view)) for raster, view in views], np.int64
    )
    reach = table[:, 1:3] * (table[:, 3:5] - 1)
    start = int((table[:, 0] + reach.clip(max=0).sum(axis=1)).min())
    end = int((table[:, 0] + reach.clip(min=0).sum(axis=1)).max()) + 3
    table[:, 0] -= start
    return start, end - start, table


def _columns(view: View) -> tuple[int, int]:
    return (view.left + view.size.width - 1, -1) if view.mirror else (view.left, 1)
