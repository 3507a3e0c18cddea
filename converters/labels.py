"""The names of classes.

imagenet.txt has ILSVRC-2012's classes (Russakovsky et al. 2015) in the order of the published weights:
each WordNet id with its first name, made longer where two classes would share one.
"""

import json
from collections import Counter
from functools import cache
from importlib import resources
from pathlib import Path

from cnnreg.converters.catalogue import DataSet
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
    """Class names in the order of a network's outputs: one a line, or in JSON, a list or a numbering."""
    try:
        text = path.read_text("utf-8-sig").strip()
        names = json.loads(text) if path.suffix.lower() == ".json" else text.split("\n")
    except ValueError as error:
        raise InputError(f"{path} can't be read: save it as UTF-8, one class a line ({error})") from None
    if isinstance(names, dict):
        names = _in_order(names, path)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{path} must be a list of class names, in the order of the outputs")
    labels = tuple(name.strip() for name in names if name.strip())
    if tuple(label.split()[0] for label in labels) == imagenet_synsets():
        return imagenet_labels()
    if len(labels) < 2:
        raise InputError(f"{path} names fewer than two classes: put one on each line")
    # The usual ImageNet lists have two cranes and two maillots.
    counts = Counter(labels)
    return tuple(f"{label} ({index})" if counts[label] > 1 else label for index, label in enumerate(labels))


def _in_order(numbering: dict[str, object], path: Path) -> list[object]:
    """From {"0": "ant"}, from Keras's {"0": ["n02219486", "ant"]}, or from `class_to_idx`, {"ant": 0}."""
    if all(isinstance(number, int) for number in numbering.values()):
        numbering = {str(number): name for name, number in numbering.items()}
    try:
        names = [numbering[str(number)] for number in range(len(numbering))]
    except KeyError as missing:
        raise InputError(f"{path} has no class {missing}: classes must be numbered from 0") from None
    return [" ".join(map(str, name)) if isinstance(name, list) else name for name in names]
