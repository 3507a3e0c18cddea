"""Choosing the images to tune on."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnnreg.datasets import Sample, match_classes, open_dataset, open_images
from cnnreg.datasets.seen import seen_by
from cnnreg.errors import InputError
from cnnreg.registry import Registry, Version
from cnnreg.service.inference.views import Ints

Remark = Callable[[str], None]


class TuningImages(NamedTuple):
    samples: list[Sample]  # in random order
    truth: Ints | None  # their classes, where the data has the version's
    unreadable: int


def select(registry: Registry, version: Version, data: Path, limit: int, remark: Remark) -> TuningImages:
    """The same random images every time, each once. A version is too sure of those that it was trained on."""
    samples, truth = _listed(version, data, remark)
    seen, chosen, trained_on, unreadable = seen_by(registry, version), dict[int, int](), 0, 0
    for place in random.Random(0).sample(range(len(samples)), len(samples)):
        try:
            digest = samples[place].digest()
        except InputError as error:
            remark(f"Skipping {samples[place].source}: {error}")
            unreadable += 1
            continue
        if digest in seen:
            trained_on += 1
        else:
            chosen.setdefault(digest, place)
        if len(chosen) == limit:
            break
    if trained_on and not chosen:
        raise InputError(f"{version} was trained on every image of {data}; tune it on other images")
    if trained_on:
        remark(f"Leaving out {trained_on} images that {version} was trained on")
    places = list(chosen.values())
    return TuningImages(
        [samples[place] for place in places], None if truth is None else truth[places], unreadable
    )


def _listed(version: Version, data: Path, remark: Remark) -> tuple[list[Sample], Ints | None]:
    """List the images, with their classes if they are the version's. Of divided data, take the test part."""
    try:
        samples = open_dataset(data, remark, for_evaluation=True).for_evaluation
    except InputError:
        return open_images(data, remark), None
    try:
        return samples, np.array(match_classes(samples, version.manifest.labels, version.manifest.synsets))
    except InputError as error:
        remark(f"Accuracy is not measured: {error}")
        return samples, None
