"""What every layout of labelled data is read into."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cnnreg.errors import InputError
from cnnreg.images import MAX_BYTES, encode_losslessly


@dataclass(frozen=True, slots=True)
class Sample:
    source: str  # a file's path, or "FILE#ROW" for a row of an IDX file
    label: str  # the class as the data spells it; empty in an unlabelled folder
    pixels: NDArray[np.uint8] | None = field(default=None, compare=False, repr=False)  # of an IDX row

    def read(self) -> bytes:
        """The encoded image."""
        if self.pixels is not None:
            return encode_losslessly(self.pixels)
        try:
            with Path(self.source).open("rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_BYTES + 1))
        except OSError as error:
            raise InputError(f"can't be read: {error.strerror}") from None

    def digest(self) -> int:
        """64 bits of the content's SHA-256: equal for identical files, whatever their names."""
        content = self.read() if self.pixels is None else self.pixels.tobytes()
        return int.from_bytes(hashlib.sha256(content).digest()[:8])


@dataclass(frozen=True)
class Dataset:
    """Data that comes undivided is all in `train`."""

    train: list[Sample]
    val: list[Sample] = field(default_factory=list)
    test: list[Sample] = field(default_factory=list)
    no_class: list[Sample] = field(default_factory=list)  # images that show none of the classes

    @property
    def for_evaluation(self) -> list[Sample]:
        return self.test or self.val or self.train
