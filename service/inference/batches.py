"""What goes into the engine and what comes out of it: a batch of images, and arrays of results."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnreg.errors import CnnregError
from cnnreg.images import Header
from cnnreg.service.inference.views import Ints

Array = NDArray[Any]
Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

# The columns of a batch's headers. Sizes are the upright image's, and DECODED is the least memory that
# Pillow takes to decode the file, counted in pixels of PIXEL_BYTES. SCAN_START is zero unless the file is a
# JPEG in one scan.
HEIGHT, WIDTH, DECODED, ORIENTATION, KIND, SCAN_START = range(6)
PIXEL_BYTES = 4
# The kinds: JPEGs that any decoder reads right, other files, upright RGB pixels, and a graph's own input.
JPEG, GREY_JPEG, FILE, PIXELS, TENSOR = range(5)
_LARGEST_USUAL_PROFILE = 2**20  # bytes; a larger one isn't worth a place among a GPU's colour tables


class Tensor(NamedTuple):
    """Input for an imported graph, which runs as it is."""

    values: Array


Input = Header | Pixels | Tensor


class ImageBatch(NamedTuple):
    """Images whose headers have been read and checked."""

    data: list[Any]  # each one's file, as bytes or a flat array; or its pixels or tensor
    headers: Ints  # a row for each
    profiles: list[bytes | None]  # the ICC profiles of the JPEG kinds

    @classmethod
    def of(cls, images: Sequence[Input]) -> ImageBatch:
        data, headers, profiles = zip(*map(_describe, images), strict=True)
        return cls(list(data), np.array(headers, np.int64), list(profiles))

    @classmethod
    def join(cls, batches: Sequence[ImageBatch]) -> ImageBatch:
        data, headers, profiles = zip(*batches, strict=True)
        return cls(list(chain(*data)), np.concatenate(headers), list(chain(*profiles)))

    @property
    def sizes(self) -> Ints:
        return self.headers[:, :DECODED]

    @property
    def areas(self) -> Ints:
        return self.headers[:, HEIGHT] * self.headers[:, WIDTH]

    def take(self, rows: Ints) -> ImageBatch:
        listed = rows.tolist()
        data, profiles = ([column[row] for row in listed] for column in (self.data, self.profiles))
        return ImageBatch(data, self.headers[rows], profiles)


class Results(NamedTuple):
    """The outcome for some of a batch's images."""

    rows: Ints  # of the images that have an answer
    columns: dict[str, Array]  # each with an entry for each of those rows
    errors: dict[int, CnnregError]  # by row
    last: bool = False  # whether the engine is done with the batch, and has let go of its data

    @classmethod
    def failed(cls, errors: dict[int, CnnregError], *, last: bool = False) -> Results:
        return cls(np.zeros(0, np.int64), {}, errors, last)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arrays as bytes. NumPy's own way took a tenth of a worker's time, for small batches."""
        arrays = [
            each if each.dtype.hasobject else (each.shape, each.dtype.str, bytearray(each.data))
            for each in (self.rows, *self.columns.values())
        ]
        return _unpickled_results, (arrays, list(self.columns), self.errors, self.last)


def _unpickled_results(arrays: list[Any], names: list[str], *rest: Any) -> Results:
    rows, *columns = (np.ndarray(*each) if isinstance(each, tuple) else each for each in arrays)
    return Results(rows, dict(zip(names, columns, strict=True)), *rest)


def decoded_pixels(image: Input) -> int:
    """The least that decoding the image holds."""
    return (
        image.decoding_bytes(1) // PIXEL_BYTES if isinstance(image, Header) else _describe(image)[1][DECODED]
    )


def content_of(image: bytes | Pixels | Tensor) -> bytes:
    """What decides whether a canary gets the image."""
    if isinstance(image, bytes):
        return image
    return (image.values if isinstance(image, Tensor) else image).tobytes()


def _describe(image: Input) -> tuple[Any, tuple[int, ...], bytes | None]:
    if isinstance(image, Header):
        plain = image.plain_jpeg and len(image.profile or b"") <= _LARGEST_USUAL_PROFILE
        kind = FILE if not plain else GREY_JPEG if image.grey else JPEG
        scan_start = image.scan_start * image.single_scan
        header = (image.height, image.width, decoded_pixels(image), image.orientation, kind, scan_start)
        return image.data, header, image.profile if plain else None
    if isinstance(image, Tensor):
        pixels = max(1, image.values.size // 3)
        return image.values, (1, pixels, pixels, 1, TENSOR, 0), None
    height, width, _ = image.shape
    return image, (height, width, height * width, 1, PIXELS, 0), None
