"""The names of classes.

imagenet.txt has ILSVRC-2012's classes (Russakovsky et al. 2015) in the order of the published weights:
each WordNet id with its first name, made longer where two classes would share one.
"""

import re
from collections.abc import Sequence
from functools import cache
from importlib import resources
from pathlib import Path

from cnnreg.converters.catalogue import DataSet
from cnnreg.datasets.labels import read_class_names, told_apart
from cnnreg.errors import InputError

CIFAR10 = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


@cache
def _imagenet() -> dict[str, str]:
    lines = resources.files(__package__).joinpath("imagenet.txt").read_text("utf-8").splitlines()
    return dict(line.split(" ", 1) for line in lines)


def imagenet_synsets() -> tuple[str, ...]:
    return tuple(_imagenet())


def imagenet_labels() -> tuple[str, ...]:
    return tuple(_imagenet().values())


def usual_labels(data_set: DataSet) -> tuple[str, ...]:
    return {"imagenet": imagenet_labels(), "cifar10": CIFAR10, "mnist": tuple("0123456789")}[data_set]


def read_labels(path: Path) -> tuple[str, ...]:
    """Read the names of a network's outputs, as they are spelled. ImageNet's WordNet ids give our names."""
    names = read_class_names(path).by_number
    if len(names) < 2:
        raise InputError(f"{path} names fewer than two classes: put one on each line")
    # People number a list from 0 or from 1. Where a program's JSON starts at 1, it leaves out a class 0.
    first = 1 if min(names) == 1 and path.suffix.lower() != ".json" else 0
    for number in range(first, first + len(names)):
        if number not in names:
            raise InputError(f"{path} has no class {number}: classes must be numbered from 0, without gaps")
    labels = tuple(names.values())
    as_synsets = tuple(label.split()[0] for label in labels) == imagenet_synsets()
    return imagenet_labels() if as_synsets else labels


def class_names(names: Sequence[str]) -> tuple[str, ...]:
    """Labels from a framework's names: each distinct, and ours for ImageNet's, however they are spelled."""
    names = [name.strip() for name in names]
    if len(names) == len(_imagenet()) and all(map(_is_spelling, names, _imagenet().items(), strict=True)):
        return imagenet_labels()
    return tuple(told_apart(dict(enumerate(names))).values())


def _is_spelling(name: str, imagenet_class: tuple[str, str]) -> bool:
    """Whether it begins with the class's WordNet id, or its first name is ours with fewer or more words."""
    synset, label = imagenet_class
    ours, theirs = (set(re.findall(r"[^\W_]+", each.partition(",")[0].casefold())) for each in (label, name))
    return synset in theirs or bool(ours & theirs and (ours <= theirs or theirs <= ours)) or label in name
