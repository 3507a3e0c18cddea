"""MNIST's file format: a big-endian header of sizes, then unsigned bytes."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cnnreg.datasets.samples import Sample
from cnnreg.errors import InputError, NotFoundError

IMAGES_FILE = re.compile(r"(?P<part>[^.].*)-images[-.]idx3-ubyte(\.gz)?")
_LARGEST = 4 << 30


def read_idx(images_file: Path) -> list[Sample]:
    """The images, with the classes in the labels file beside them."""
    stem = images_file.name.rpartition("-images")[0]
    labels_file = min(
        (file for file in images_file.parent.iterdir() if file.name.startswith(f"{stem}-labels")),
        default=None,
    )
    if labels_file is None:
        raise NotFoundError(f"{images_file} has no labels: put {stem}-labels-idx1-ubyte beside it")
    images, labels = _read_array(images_file, dimensions=3), _read_array(labels_file, dimensions=1)
    if len(images) != len(labels):
        raise InputError(f"{images_file} holds {len(images)} images but {labels_file} {len(labels)} labels")
    return [Sample(f"{images_file}#{row}", str(label), images[row]) for row, label in enumerate(labels)]


def _read_array(path: Path, dimensions: int) -> NDArray[np.uint8]:
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions or not 0 < math.prod(shape) <= _LARGEST:
                raise InputError(f"{path} is not a {dimensions}-dimensional IDX file of 1 byte to 4 GiB")
            return np.frombuffer(file.read(math.prod(shape)), np.uint8).reshape(shape)
    except struct.error, ValueError, EOFError, gzip.BadGzipFile, zlib.error:
        raise InputError(f"{path} is damaged or cut short; download it again") from None
