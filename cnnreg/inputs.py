"""What the Python API takes as an image."""

import io
import os
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnreg.errors import CnnregError, InputError
from cnnreg.images.encoding import encode_losslessly
from cnnreg.images.limits import MAX_BYTES, check_length

ImageLike = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | io.IOBase | Image.Image | NDArray[np.uint8]
)
Images = ImageLike | Iterable[ImageLike]

# Built once: a union written inside `isinstance` costs more than the check.
_PATHS = (str, os.PathLike)
_BYTES = (bytes, bytearray, memoryview)
_ITERABLE_IMAGES = (*_BYTES, str, io.IOBase)


def load(images: Images) -> Iterator[tuple[str, bytes | CnnregError]]:
    """Each image's name (its path, else its position) with its encoded bytes, or why it has none."""
    for position, image in enumerate(several(images)):
        source = _as_text(image) if isinstance(image, _PATHS) else f"#{position}"
        try:
            yield source, encoded(image)
        except CnnregError as error:
            yield source, error


def encoded(image: ImageLike) -> bytes:
    if isinstance(image, _BYTES):
        data = bytes(image)
    elif isinstance(image, _PATHS):
        data = _read(image)
    elif isinstance(image, io.BufferedIOBase | io.RawIOBase):
        data = image.read(MAX_BYTES + 1) or b""
    elif isinstance(image, Image.Image | np.ndarray):
        data = encode_losslessly(image)
    else:
        raise InputError(
            f"a {type(image).__name__} is no image; give a path, bytes, a file, a Pillow image or an array"
        )
    check_length(len(data))
    return data


def several(images: Images) -> Iterable[ImageLike]:
    """The images, one by one, whether one or many were given."""
    if isinstance(images, np.ndarray):
        return images if images.ndim == 4 else [images]
    if isinstance(images, _ITERABLE_IMAGES) or not isinstance(images, Iterable):
        return [images]
    return images


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (a Path costs as much as the read)
            # A pipe has no size. Asking for the limit outright would allocate it for every file.
            return file.read(min(os.fstat(file.fileno()).st_size or MAX_BYTES, MAX_BYTES) + 1)
    except OSError as error:
        raise InputError(f"the file can't be read: {error.strerror}") from error


def _as_text(path: str | os.PathLike[str]) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
