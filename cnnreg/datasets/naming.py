"""Giving numbered classes their names, from a file beside the data."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from cnnreg.datasets.classes import whole_number
from cnnreg.datasets.folder_tables import FolderTables
from cnnreg.datasets.folders import files_in, subfolders
from cnnreg.datasets.labels import read_class_names
from cnnreg.datasets.names import is_container, split_in, words
from cnnreg.datasets.samples import NO_CLASS, Remark, Sample, labels_of
from cnnreg.datasets.spool import Spool
from cnnreg.datasets.webdataset import TAR_SUFFIXES, is_webdataset, read_tar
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
        if not (names := _names_by_number(file, used)):
            continue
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


def _names_by_number(file: Path, used: set[int]) -> dict[int, str]:
    """The file's names, counted as the data counts its classes. Empty if it is no list of classes."""
    try:
        names, numbered = read_class_names(file)
    except InputError:  # the name of the file is only a hint
        return {}
    if len(names) < 2 or any(map(_IMAGE_OR_NUMBER.search, names.values())):
        return {}
    if numbered or max(used) > len(names):
        return names
    for labels in chain([set(map(str, used))], _labels_in_splits(file.parent)):
        numbers = set(map(whole_number, labels))
        if 0 in numbers:
            return names
        if len(names) in numbers:
            return {number + 1: name for number, name in names.items()}
    first = min(used)
    raise InputError(
        f"class {first} could be {names[first]!r} or {names[first - 1]!r}: no image has class 0 or "
        f"{len(names)} to show whether {file} counts from 0 or 1; number its names"
    )


def _labels_in_splits(folder: Path) -> Iterator[set[str]]:
    """The classes in each part of the data set, the cheapest to read first. `folder` may be one split."""
    name = folder.resolve().name
    root = folder / ".." if split_in(name) and is_container(name) else folder
    splits = [each for each in subfolders(root) if split_in(each.name)]
    yield {each.name for split in splits for each in subfolders(split)}
    for place in (root, *splits):
        with suppress(InputError):  # a faulty part is reported when it is the data
            yield labels_of(FolderTables(place, set(), lambda _: None).read_named())
            for shard in files_in(place, lambda name: name.lower().endswith(TAR_SUFFIXES)):
                yield labels_of(read_tar(shard, Spool())) if is_webdataset(shard) else set()


def _is_names_file(name: str) -> bool:
    named = not _OF_NAMES.isdisjoint(words(name)) and not split_in(name)
    return name.lower() == "data.yaml" or (name.lower().endswith(_NAMES_SUFFIXES) and named)
