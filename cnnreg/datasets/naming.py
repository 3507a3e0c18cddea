"""Giving numbered classes their names, from a file beside the data."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cnnreg.datasets.classes import whole_number
from cnnreg.datasets.folders import files_in, subfolders
from cnnreg.datasets.labels import read_class_names
from cnnreg.datasets.names import split_in, words
from cnnreg.datasets.samples import NO_CLASS, Remark, Sample, labels_of
from cnnreg.errors import InputError, listing

_NAMES_SUFFIXES = (".txt", ".json", ".csv", ".tsv", ".yaml", ".yml", ".names")
_OF_NAMES = frozenset(
    {"classes", "class", "classnames", "labels", "label", "labelmap", "names", "name", "signnames"}
    | {"categories", "map", "mapping"}
)
# What a "name" looks like when a table of images is read as a list of classes.
_IMAGE_OR_NUMBER = re.compile(r"\.(jpe?g|png)\b|^\d+ \(\d+\)$|[,;\t]\d+$", re.IGNORECASE)


def with_class_names(
    samples: Sequence[Sample], folder: Path, tables: set[Path], remark: Remark
) -> list[Sample]:
    """Where all classes are numbers and a file in `folder` names them, as `classes.txt` does, those names.

    `tables` are known to list images.
    """
    numbers = {label: whole_number(label) for label in labels_of(samples) - {NO_CLASS}}
    used = {number for number in numbers.values() if number is not None}
    if not used or None in numbers.values():
        return list(samples)
    for file in sorted(set(files_in(folder, _is_names_file)) - tables):
        with suppress(InputError):  # the name of the file is only a hint
            names, numbered = read_class_names(file)
            if len(names) < 2 or any(map(_IMAGE_OR_NUMBER.search, names.values())):
                continue
            every = used | _numbers_in_splits(folder)
            if not numbered and 0 not in every and max(every) == len(names):
                names = {number + 1: name for number, name in names.items()}
            if missing := sorted(used - set(names)):
                remark(f"Not using the names in {file}, which has none for class {listing(missing, 5)}")
                continue
            first = min(used)
            remark(f"Naming the classes by {file}, so that {first} is {names[first]!r}")
            return [
                each
                if (number := numbers.get(each.label)) is None
                else replace(each, label=names[number], number=number)
                for each in samples
            ]
    return list(samples)


def _numbers_in_splits(folder: Path) -> set[int]:
    """Of the class folders in all splits. One split alone may not show whether they count from 0 or 1."""
    splits = (each for each in subfolders(folder) if split_in(each.name))
    numbers = (whole_number(each.name) for split in splits for each in subfolders(split))
    return {number for number in numbers if number is not None}


def _is_names_file(name: str) -> bool:
    named = not _OF_NAMES.isdisjoint(words(name)) and not split_in(name)
    return name.lower() == "data.yaml" or (name.lower().endswith(_NAMES_SUFFIXES) and named)
