"""The photo to explain, and values laid over it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from cnnreg.errors import CnnregError, InputError
from cnnreg.images import Picture, read_image
from cnnreg.inputs import ImageLike, load
from cnnreg.registry.manifest import Preprocessing
from cnnreg.service.inference import views
from cnnreg.service.inference.batches import Floats, Pixels
from cnnreg.service.inference.preprocessing import resampling_of
from cnnreg.service.inference.protocols import MAX_SCALE
from cnnreg.service.inference.views import Ints, Size
from cnnreg.service.locating.boxes import Reals
from cnnreg.service.locating.class_maps import interpolation

Centres = NDArray[np.float64]


@dataclass(frozen=True)
class Photo:
    name: str  # without its folders, since pictures get passed on
    picture: Picture  # in sRGB
    content: bytes

    @classmethod
    def open(cls, image: ImageLike) -> Self:
        ((source, content),) = load([image])
        try:
            if isinstance(content, CnnregError):
                raise content
            return cls(Path(source).name, read_image(content, MAX_SCALE), content)
        except InputError as error:
            raise InputError(f"{source!r}: {error}") from None

    @property
    def size(self) -> Size:
        return Size(self.picture.height, self.picture.width)

    def at(self, short_side: int, steps: Preprocessing) -> Pixels:
        """All of it, upright, in the proportions and colours in which a version sees it."""
        return self._resized(views.resized(views.as_seen(np.array([self.size]), steps), short_side), steps)

    def fitted(self, steps: Preprocessing) -> Pixels:
        """All of it, fitted to a version's crop as the version fits it, but neither cut nor padded."""
        return self._resized(views.fitted(np.array([self.size]), views.uncropped(steps)), steps)

    def _resized(self, sizes: Ints, steps: Preprocessing) -> Pixels:
        picture = read_image(self.content, as_stored=True) if steps.colours == "stored" else self.picture
        ((height, width),) = sizes.tolist()
        return picture.resized(width, height, resampling_of(views.style_of(steps)))

    def point(self, resized: Pixels, y: float, x: float) -> tuple[int, int]:
        """The x and y in the upright original of a pixel of a resized copy."""
        place = (np.array([y, x]) + 0.5) * self.size / resized.shape[:2]
        row, column = place.clip(0, np.subtract(self.size, 1))
        return int(column), int(row)


@dataclass(frozen=True)
class Heat:
    """A value for each cell of a grid on `pixels`. Cell (i, j) is centred on pixel (ys[i], xs[j])."""

    pixels: Pixels
    ys: Centres
    xs: Centres
    values: Floats

    @property
    def highest(self) -> tuple[float, float]:
        return self._centre_of(float(self.values.max()))

    @property
    def lowest(self) -> tuple[float, float]:
        return self._centre_of(float(self.values.min()))

    def interpolated(self) -> Reals:
        """A value for every pixel: bilinear between the cells' centres, and level beyond them."""
        down, across = self._weights()
        return np.asarray(down @ self.values @ across.T)

    def nearest_cells(self) -> tuple[NDArray[np.intp], ...]:
        """An index that spreads anything shaped like `values` over the pixels."""
        return np.ix_(*(weights.argmax(axis=1) for weights in self._weights()))

    def _centre_of(self, value: float) -> tuple[float, float]:
        """Of the cells that have this value, the one nearest their middle."""
        cells = np.argwhere(self.values == value)
        row, column = cells[np.linalg.norm(cells - cells.mean(axis=0), axis=1).argmin()]
        return float(self.ys[row]), float(self.xs[column])

    def _weights(self) -> tuple[Reals, Reals]:
        """For each axis, how much each pixel takes of each cell."""
        rows, columns = (np.arange(length, dtype=float) for length in self.pixels.shape[:2])
        return interpolation(self.ys, rows), interpolation(self.xs, columns)
