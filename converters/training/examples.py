"""The images of a run: each is read once before training, and small ones are then held in memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from cnnreg.converters.training.progress import progress_bar
from cnnreg.datasets import Sample
from cnnreg.errors import InputError
from cnnreg.registry.manifest import Preprocessing
from cnnreg.service.batch.streams import ahead
from cnnreg.service.inference.batches import Pixels
from cnnreg.service.inference.devices import usable_cores
from cnnreg.service.inference.preprocessing import centre_input

Positions = NDArray[np.intp]

_MOST_HELD_BYTES = 2**30
_SURVEYED_AT_ONCE = 64


@dataclass(frozen=True)
class Examples:
    samples: list[Sample]
    classes: NDArray[np.int64]
    digests: NDArray[np.uint64]
    preprocessing: Preprocessing
    held: Pixels | None  # the centre crops, [N, height, width, 3], if they fit

    def __len__(self) -> int:
        return len(self.samples)

    def take(self, positions: Sequence[int] | Positions) -> Examples:
        index = np.asarray(positions, np.intp)
        held = None if self.held is None else self.held[index]
        samples = [self.samples[at] for at in index]
        return Examples(samples, self.classes[index], self.digests[index], self.preprocessing, held)

    def centres(self, chunks: Iterable[Positions]) -> Iterator[Pixels]:
        if self.held is not None:
            return (self.held[chunk] for chunk in chunks)
        return self.crops(chunks, lambda data, _: centre_input(data, self.preprocessing))

    def crops(self, chunks: Iterable[Positions], cut: Callable[[bytes, int], Pixels]) -> Iterator[Pixels]:
        """For each chunk, what `cut` makes of its images' bytes and positions."""

        def cut_one(at: int) -> Pixels:
            try:
                return cut(self.samples[at].read(), at)
            except InputError as error:
                raise InputError(f"{self.samples[at].source!r} changed during training: {error}") from None

        return _ahead(lambda chunk: np.stack([cut_one(at) for at in chunk]), chunks)


def survey(
    samples: Sequence[Sample], classes: Sequence[int], preprocessing: Preprocessing, quiet: bool
) -> tuple[Examples, list[str]]:
    """The samples that decode, and a line about each of the others."""
    shape = (len(samples), *preprocessing.crop_size, 3)
    held = np.empty(shape, np.uint8) if np.prod(shape) <= _MOST_HELD_BYTES else None
    digests = np.zeros(len(samples), np.uint64)
    failures: dict[int, str] = {}

    def inspect(chunk: Positions) -> int:
        for at in chunk:
            try:
                crop = centre_input(samples[at].read(), preprocessing)
                digests[at] = samples[at].digest()
            except InputError as error:
                failures[at] = f"{samples[at].source}: {error}"
            else:
                if held is not None:
                    held[at] = crop
        return len(chunk)

    with progress_bar("Reading", len(samples), hidden=quiet) as bar:
        for count in _ahead(inspect, chunked(np.arange(len(samples)), _SURVEYED_AT_ONCE)):
            bar.update(count)
    examples = Examples(list(samples), np.array(classes, np.int64), digests, preprocessing, held)
    if failures:
        examples = examples.take([at for at in range(len(samples)) if at not in failures])
    return examples, [failures[at] for at in sorted(failures)]


def chunked(positions: Positions, most: int) -> list[Positions]:
    """As few chunks as can be, of nearly equal sizes: a last batch of one would upset batch normalisation."""
    return np.array_split(positions, -(-len(positions) // most)) if len(positions) else []


def decoding_threads() -> int:
    """torchrun limits torch to one thread, which would starve a GPU, so there the cores are shared out."""
    processes = os.getenv("LOCAL_WORLD_SIZE")
    return max(2, min(16, usable_cores() // int(processes) if processes else torch.get_num_threads()))


def _ahead[Item, Result](work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with threads that keep a few results ready. Decoding and resizing release the GIL."""
    return ahead(work, items, decoding_threads() + 1)  # one is always the result being used
