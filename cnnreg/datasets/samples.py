"""What every layout of labelled data is read into."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnreg.errors import InputError
from cnnreg.images import MAX_BYTES, encode_losslessly

NO_CLASS = "_none"  # the label of images that show none of the classes

Remark = Callable[[str], None]  # hears what the reader leaves out or assumes


class Span(NamedTuple):
    """Where an encoded image is stored."""

    file: str | int  # a path, or a descriptor that stays open
    start: int
    size: int

    def read(self, offset: int = 0, most: int = MAX_BYTES + 1) -> bytes:
        count, start = min(self.size - offset, most), self.start + offset
        if isinstance(self.file, int):
            return os.pread(self.file, count, start)
        with Path(self.file).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), count, start)


@dataclass(frozen=True, slots=True)
class Sample:
    source: str  # a file's path, "SHARD::NAME", or "FILE#ROW" for a row of an array
    label: str  # the class as the data spells it; empty if it has none
    pixels: NDArray[np.uint8] | None = field(default=None, compare=False, repr=False)  # of an array's row
    member: Callable[[], Span] | None = field(default=None, compare=False, repr=False)  # finds it in a shard
    number: int | None = field(default=None, compare=False)  # of the class, if the data states one too
    split: str = field(default="", compare=False)  # "train", "val" or "test"; empty in undivided data

    def span(self) -> Span:
        """Where an image that is not an array's row lies. Raises OSError."""
        return self.member() if self.member else Span(self.source, 0, Path(self.source).stat().st_size)

    def read(self) -> bytes:
        """The encoded image."""
        if self.pixels is not None:
            return encode_losslessly(self.pixels)
        try:
            return self.span().read()
        except OSError as error:
            raise InputError(f"can't be read: {error.strerror}") from None

    def content(self) -> bytes | InputError:
        """The encoded image, or why it can't be read, as the engine takes them."""
        try:
            return self.read()
        except InputError as error:
            return error

    def digest(self, encoded: bytes | None = None) -> int:
        """64 bits of the content's SHA-256: equal for identical files, whatever their names.

        A caller that has read the image may pass it, to save reading it again.
        """
        content = (encoded or self.read()) if self.pixels is None else self.pixels.tobytes()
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


def labels_of(samples: Iterable[Sample]) -> set[str]:
    return {sample.label for sample in samples} - {""}


def as_text(name: str) -> str:
    r"""A file name that any output can hold: a byte that isn't UTF-8 becomes `\xe9`."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")
