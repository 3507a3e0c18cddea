"""A sample of a data set, as the centre crops that a network sees."""

import os
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor
from tqdm import tqdm

from cnnreg.converters.training.examples import Examples, chunked, survey
from cnnreg.converters.training.feeds import as_images
from cnnreg.datasets import data_name, open_images
from cnnreg.errors import InputError
from cnnreg.registry import Version
from cnnreg.service.inference.batches import Pixels

_BATCH_PIXELS = 4 * 224 * 224


@dataclass(frozen=True)
class Crops:
    description: str
    _examples: Examples

    def __getitem__(self, position: int) -> Pixels:
        (crops,) = self._examples.centres([np.array([position])])
        return np.asarray(crops[0])

    def source(self, position: int) -> str:
        return os.fsencode(self._examples.samples[position].source).decode(errors="backslashreplace")

    def batches(self, task: str) -> Iterator[Tensor]:
        count, crop = len(self._examples), self._examples.preprocessing.crop
        chunks = chunked(np.arange(count), max(1, _BATCH_PIXELS // crop**2))
        with tqdm(desc=task, total=count, unit=" images", leave=False, disable=None) as bar:
            for pixels in self._examples.centres(chunks):
                yield as_images(pixels)
                bar.update(len(pixels))


def sample_crops(
    data: Path, version: Version, limit: int, remark: Callable[[str], None] = lambda _: None
) -> Crops:
    """The same random `limit` images every time. Copies of a file count once."""
    listed = open_images(data)
    samples = random.Random(0).sample(listed, min(limit, len(listed)))
    examples, failures = survey(samples, [0] * len(samples), version.manifest.preprocessing, quiet=False)
    if not len(examples):
        raise InputError(f"no image of {data} can be read: {failures[0]!r}")
    for failure in failures:
        remark(f"Skipping {failure}")
    _, firsts = np.unique(examples.digests, return_index=True)
    share = f"{len(firsts):,} of the {len(listed):,}" if len(firsts) < len(listed) else f"the {len(listed):,}"
    return Crops(f"{share} images in {data_name(data)}", examples.take(np.sort(firsts)))
