"""Grids of small images."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray

from cnnreg.explain.drawing.canvas import MARGIN, WIDTH, picture
from cnnreg.service.inference.batches import Floats, Pixels

_GAP, _LABEL = 0.06, 0.2  # inches
_TALLEST = 3.0


class UnitView(NamedTuple):
    """What one cell of a feature map sees, and what in it the cell responds to."""

    activation: float
    patch: Pixels
    projection: Floats | None  # signed, [y, x, colours]


Tile = tuple[str, Pixels]


@picture
def filters(figure: Figure, weights: Floats) -> None:
    _sheet(figure, [(str(number), pixels) for number, pixels in enumerate(_signed(weights))], columns=16)


@picture
def activations(figure: Figure, pixels: Pixels, maps: Mapping[int, Floats]) -> None:
    tiles = [(f"map {number} ({values.max():.3g})", _heated(values)) for number, values in maps.items()]
    height, width, _ = pixels.shape
    _sheet(figure, [("photo", pixels), *tiles], columns=6 if width < 2.5 * height else 3)


@picture
def projections(figure: Figure, views: Mapping[int, UnitView]) -> None:
    tiles = [(f"map {number} ({view.activation:.3g})", _pair([view], 1)) for number, view in views.items()]
    _sheet(figure, tiles, columns=2)


@picture
def top_nine(figure: Figure, views: Mapping[int, Sequence[UnitView]]) -> None:
    tiles = [(f"map {number}", _pair(nine, 3)) for number, nine in views.items()]
    height, width, _ = tiles[0][1].shape
    _sheet(figure, tiles, columns=4 * height // width)


@picture
def evolution(figure: Figure, epochs: Mapping[int, Mapping[int, UnitView]]) -> None:
    """A row for each map: its projection at each epoch, then the last one's patch."""
    *_, last = epochs.values()
    tiles: list[Tile] = []
    for number, final in last.items():
        for epoch, views in epochs.items():
            if (projection := views[number].projection) is not None:
                tiles.append((f"epoch {epoch}", _signed(projection)))
        tiles.append((f"map {number}", final.patch))
    _sheet(figure, tiles, columns=len(epochs) + 1)


def _sheet(figure: Figure, tiles: Sequence[Tile], columns: int) -> None:
    """Rows of labelled tiles, all shaped like the first."""
    columns = min(columns, len(tiles))
    aspect = tiles[0][1].shape[0] / tiles[0][1].shape[1]
    width = min((WIDTH - 2 * MARGIN + _GAP) / columns - _GAP, _TALLEST / aspect)
    pitch = _LABEL + width * aspect + _GAP
    total = math.ceil(len(tiles) / columns) * pitch + MARGIN
    figure.set(figheight=total, layout_engine="none")
    axes = figure.add_axes((0, 0, 1, 1))
    for at, (label, pixels) in enumerate(tiles):
        row, column = divmod(at, columns)
        left, top = MARGIN + column * (width + _GAP), _LABEL + _GAP + row * pitch
        axes.imshow(pixels, extent=(left, left + width, top + width * aspect, top))
        axes.text(left, top - 0.05, label, size=8)
    axes.set(xlim=(0, WIDTH), ylim=(total, 0))
    axes.set_axis_off()


def _pair(views: Sequence[UnitView], side: int) -> Pixels:
    """A square of projections, where there are any, and a square of patches."""
    projected = [_signed(view.projection) for view in views if view.projection is not None]
    return np.hstack([_mosaic(part, side) for part in (projected, [view.patch for view in views]) if part])


def _mosaic(squares: Sequence[Pixels], side: int) -> Pixels:
    zoom = math.ceil(40 / len(squares[0]))  # so that the white lines stay thin beside tiny patches
    length = zoom * len(squares[0])
    pitch = length + length // 40
    mosaic = np.full((side * pitch, side * pitch, 3), 255, np.uint8)
    for at, square in enumerate(squares):
        top, left = (pitch * place for place in divmod(at, side))
        mosaic[top : top + length, left : left + length] = square.repeat(zoom, 0).repeat(zoom, 1)
    return mosaic


def _signed(values: Floats) -> Pixels:
    """Zero as mid-grey. The few largest values are clipped, or they would wash out the rest."""
    sizes = np.abs(values[values != 0])
    reach = np.quantile(sizes, 0.997) if sizes.size else 1
    levels = (127.5 * (1 + values / reach)).clip(0, 255).round().astype(np.uint8)
    return np.broadcast_to(levels, (*values.shape[:-1], 3))


def _heated(values: Floats) -> Pixels:
    lowest = values.min(initial=0)
    colours: NDArray[np.uint8] = colormaps["inferno"](
        (values - lowest) / (values.max() - lowest or 1), bytes=True
    )
    return colours[..., :3]
