"""Maps of a whole image at each of some scales, from the few input shapes of `multi-scale`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise

import numpy as np

from cnnreg.errors import InputError
from cnnreg.registry.manifest import Grid
from cnnreg.service.inference import views
from cnnreg.service.inference.backend import Floats, Network
from cnnreg.service.inference.engine import Program, Run
from cnnreg.service.inference.programs import check_finite
from cnnreg.service.inference.protocols import Pass, Protocol, input_sizes
from cnnreg.service.inference.views import Size, View
from cnnreg.service.locating.boxes import Reals

MAX_PIXELS = 32_000_000  # of one image, at all its scales


@dataclass(frozen=True)
class Sheet:
    """One output over the whole image, which the network saw resized to `canvas`."""

    values: Floats  # [channels, rows, columns]
    ys: Reals  # the cells' centres, in the canvas's pixels
    xs: Reals
    canvas: Size
    stride: int

    @property
    def points(self) -> Reals:
        """Each cell's x and y, row by row."""
        return np.stack(np.meshgrid(self.xs, self.ys), axis=-1).reshape(-1, 2)

    @property
    def extent(self) -> Reals:
        """What turns a box's shares into the canvas's pixels."""
        return np.array(self.canvas[::-1] * 2, float)


# For each output, its sheet at each scale.
Scan = Mapping[str, Sequence[Sheet]]


class Scanner:
    """A graph, ready to give some of its outputs at some scales."""

    def __init__(self, name: str, network: Network, grids: Mapping[str, Grid], scales: Sequence[int]) -> None:
        self.name, self.network, self._grids, self._scales = name, network, grids, tuple(scales)
        (sizes,) = input_sizes(Protocol("scan", (Pass(views.tiles, scales=self._scales),))).values()
        self._lanes = network.lanes(sizes)

    def scan(self, image: Size) -> Program[tuple[Scan, int]]:
        """The scan, and how many views it took."""
        tilings = [overlapping_tiles(image, scale) for scale in self._scales]
        if sum(tiles[0].canvas.area for tiles in tilings) > MAX_PIXELS:
            raise InputError("the image is too long to search at these scales; crop it, or give smaller ones")
        names = tuple(self._grids)
        runs = [Run(self.name, self._lanes[tile.size], tile, names) for tiles in tilings for tile in tiles]
        outputs = iter((yield runs))
        scan: dict[str, list[Sheet]] = {name: [] for name in names}
        for tiles in tilings:
            for name, maps in zip(names, zip(*islice(outputs, len(tiles)), strict=True), strict=True):
                scan[name].append(stitch(tiles, maps, self._grids[name]))
        return scan, len(runs)


def overlapping_tiles(image: Size, scale: int) -> list[View]:
    """The tiles of `multi-scale`, and one more across each seam, so that no object is seen only in halves."""
    (tiles,) = views.tiles(image, scale, 0)
    across = [a._replace(top=(a.top + b.top) // 2, left=(a.left + b.left) // 2) for a, b in pairwise(tiles)]
    return sorted([*tiles, *across])


def stitch(tiles: Sequence[View], maps: Sequence[Floats], grid: Grid) -> Sheet:
    """Join the tiles' maps. Where tiles overlap, a cell comes from the one whose middle is nearest."""
    canvas, size = tiles[0].canvas, tiles[0].size
    along = int(canvas.width >= canvas.height)
    # A grid counts pixels by index, and pixel i lies from i to i + 1.
    places = [grid.centre + 0.5 + grid.stride * np.arange(cells) for cells in maps[0].shape[1:]]
    starts = np.array([(tile.top, tile.left)[along] for tile in tiles])
    everywhere = starts[:, None] + places[along]
    seams = (starts[1:] + starts[:-1] + size[along]) / 2
    kept = np.searchsorted(seams, everywhere) == np.arange(len(tiles))[:, None]
    parts = [values.compress(own, axis=1 + along) for values, own in zip(maps, kept, strict=True)]
    values = np.concatenate(parts, axis=1 + along)
    check_finite(values)
    places[along] = everywhere[kept]
    return Sheet(values, places[0], places[1], canvas, grid.stride)
