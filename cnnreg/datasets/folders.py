"""Listing folders, and the classes that folders and file names give."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from cnnreg.datasets.names import SPLITS, class_of, is_container
from cnnreg.datasets.samples import Remark, Sample, as_text
from cnnreg.errors import listing
from cnnreg.images import is_junk
from cnnreg.tables import is_image_name

_CLASS_AND_NUMBER = re.compile(r"([^\W\d_]\D*?)[ ._-]*\(?\d+\)?\.\w+")  # cat.7.jpg, Maine_Coon_12.jpg
_CAMERA_PREFIX = re.compile(r"dsc[fn]?|pxl|p|mg|dji|gopr|frame|scan|screenshot|photo|pic", re.IGNORECASE)


def subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not _is_clutter(entry.name))


def files_in(folder: Path, wanted: Callable[[str], object]) -> list[Path]:
    """The folder's own files whose names are wanted, sorted."""
    with os.scandir(folder) as entries:
        named = (entry for entry in entries if wanted(entry.name) and not _is_clutter(entry.name))
        return sorted(Path(entry) for entry in named if not entry.is_dir())


def files_below(
    folder: Path, wanted: Callable[[str], object] = is_image_name, above: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """The wanted files at any depth, in a fixed order: a folder's own, then its subfolders'."""
    if folder.resolve() in above:  # a symbolic link that loops
        return
    try:
        with os.scandir(folder) as entries:
            yield from sorted(entry.path for entry in entries if wanted(entry.name) and not entry.is_dir())
    except PermissionError:
        if folder.name != "lost+found":  # at the top of a volume, and only root's to list
            raise
        return
    for subfolder in subfolders(folder):
        yield from files_below(subfolder, wanted, above | {folder.resolve()})


def read_class_folder(folder: Path) -> list[Sample]:
    """All the images below it. Its own `train/` and `test/`, if it has both, divide them."""
    label = class_of(as_text(folder.name))
    splits = {each.name: SPLITS[name] for each in subfolders(folder) if (name := each.name.lower()) in SPLITS}
    if len(splits) < 2:
        return [Sample(file, label) for file in files_below(folder)]
    return [
        Sample(file, label, split=splits.get(Path(file).relative_to(folder).parts[0], ""))
        for file in files_below(folder)
    ]


def labelled_by_file_name(samples: Sequence[Sample], remark: Remark) -> list[Sample]:
    """With the classes in names such as `cat.7.jpg`, if every name has one and they look like classes."""
    matches = [_CLASS_AND_NUMBER.fullmatch(as_text(each.source.rpartition("/")[2])) for each in samples]
    labels = [match[1] for match in matches if match]
    classes = sorted(set(labels))
    if len(labels) < len(samples) or not 2 <= len(classes) <= len(samples) / 2:
        return list(samples)
    if any(_CAMERA_PREFIX.fullmatch(name) or is_container(name) for name in classes):
        return list(samples)
    remark(f"Taking the classes from the files' names: {listing(classes, 5)}")
    return [replace(sample, label=label) for sample, label in zip(samples, labels, strict=True)]


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or is_junk(name)
