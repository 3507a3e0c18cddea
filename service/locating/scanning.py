"""Maps of a whole image at each of some scales, from the few input shapes of `multi-scale`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cnnreg.errors import InputError
from cnnreg.registry.manifest import Grid, Preprocessing
from cnnreg.service.inference import views
from cnnreg.service.inference.backend import LoadedGraph
from cnnreg.service.inference.batches import Array, Floats
from cnnreg.service.inference.gathering import Gathering
from cnnreg.service.inference.protocols import Pass
from cnnreg.service.inference.scores import check_finite
from cnnreg.service.inference.views import CANVAS, SIZE, TOP, VOTE, Ints, Size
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

    def __init__(
        self,
        name: str,
        network: LoadedGraph,
        grids: Mapping[str, Grid],
        scales: Sequence[int],
        steps: Preprocessing,
    ) -> None:
        self._name, self._grids = name, grids
        self._pass = Pass(views.stretched, scales=tuple(scales), mirror=False, preprocessing=steps)
        self._runners = network.runners(self._pass.input_sizes())

    def reducer(self, sizes: Ints, use: Callable[[Size, Scan, int], object]) -> Gathering:
        """An image's value is what `use` makes of its size, its scan, and how many views that took."""

        def finish(row: int, tiles: Ints, outputs: list[Sequence[Array]]) -> object:
            scales = [np.flatnonzero(tiles[:, VOTE] == vote) for vote in range(len(self._pass.scales))]
            scan = {
                name: [stitch(tiles[own], [outputs[tile][place] for tile in own], grid) for own in scales]
                for place, (name, grid) in enumerate(self._grids.items())
            }
            return use(Size(*sizes[row].tolist()), scan, len(tiles))

        table = self._pass.views(sizes)
        gathering = Gathering(self._name, self._runners, tuple(self._grids), table, finish)
        for row in np.flatnonzero(table[..., CANVAS].prod(axis=2).sum(axis=1) > MAX_PIXELS).tolist():
            advice = "crop it, or give smaller ones"
            gathering.refused[row] = InputError(f"the image is too long to search at these scales; {advice}")
        return gathering


def stitch(tiles: Ints, maps: Sequence[Floats], grid: Grid) -> Sheet:
    """Join the tiles' maps. Where tiles overlap, a cell comes from the one whose middle is nearest."""
    canvas, size = Size(*tiles[0, CANVAS].tolist()), tiles[0, SIZE]
    along = int(canvas.width >= canvas.height)
    # A grid counts pixels by index, and pixel i lies from i to i + 1.
    places = [grid.centre + 0.5 + grid.stride * np.arange(cells) for cells in maps[0].shape[1:]]
    starts = tiles[:, TOP + along]
    everywhere = starts[:, None] + places[along]
    seams = (starts[1:] + starts[:-1] + size[along]) / 2
    kept = np.searchsorted(seams, everywhere) == np.arange(len(tiles))[:, None]
    parts = [values.compress(own, axis=1 + along) for values, own in zip(maps, kept, strict=True)]
    values = np.concatenate(parts, axis=1 + along)
    check_finite(values)
    places[along] = everywhere[kept]
    return Sheet(values, places[0], places[1], canvas, grid.stride)
