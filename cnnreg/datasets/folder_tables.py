"""Choosing among the tables that lie beside a data set's images, and joining what they say."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cnnreg.datasets.annotations import NoImagesError, labelled_by_path, read_table
from cnnreg.datasets.columns import UnclearClassError
from cnnreg.datasets.finding import ImageFinder
from cnnreg.datasets.folders import files_in, subfolders
from cnnreg.datasets.names import other_words, split_in, words
from cnnreg.datasets.samples import Remark, Sample, labels_of
from cnnreg.errors import InputError, listing
from cnnreg.tables import is_image_name

_TABLE_FOLDERS = frozenset({"meta", "metadata", "labels", "annotations", "splits", "lists"})
_SUFFIXES = (".csv", ".tsv", ".jsonl", ".txt", ".lst", "metadata.parquet")
_OF_LABELS = frozenset(
    {"labels", "label", "classes", "metadata", "annotations", "annotation", "anno"}
    | {"groundtruth", "truth", "gt", "split", "splits", "list", "solution"}
)
_OF_OTHER_THINGS = frozenset(
    {"submission", "readme", "license", "licence", "boxes", "bbox", "audit", "scores"}
)
_CELL = re.compile(r'[^,;|"/\\\s]+')
_BYTES_INSPECTED = 2**14
_SHORTEST_ID = 5  # characters; a shorter cell may equal an image's name by chance


class FolderTables:
    """A folder's tables, sorted by what their names promise. `used` collects those that list images."""

    def __init__(self, folder: Path, used: set[Path], remark: Remark) -> None:
        self.finder, self._used, self._remark = ImageFinder(folder), used, remark
        self.faults: list[InputError] = []  # of tables that may have been meant
        files = _table_files(folder)
        self._of_splits = _by_split(files)  # train.csv, valid.txt
        rest = [file for file in files if file not in self._of_splits.values()]
        # labels.csv, _classes.csv or metadata.jsonl, and last splits.csv
        self._of_all = sorted(filter(_is_of_all, rest), key=_promises_splits)
        self._others = [
            file
            for file in rest
            if file not in self._of_all and (file.suffix != ".txt" or split_in(file.stem))
        ]

    def read_named(self) -> list[Sample]:
        """The splits' own tables. A table of all images adds the classes that they lack, and other rows."""
        whole = self._with_listed_splits(next(filter(None, map(self._try, self._of_all)), []))
        divided = [sample for split, file in self._of_splits.items() for sample in self._try(file, split)]
        by_source = {each.source: each for each in whole}
        divided = [
            each if each.label else replace(by_source.get(each.source, each), split=each.split)
            for each in divided
        ]
        placed = {(each.source, each.label) for each in divided}
        samples = divided + [each for each in whole if (each.source, each.label) not in placed]
        if any(each.split for each in samples):
            return self._with_classes_from_paths(samples)
        return samples

    def read_any_other(self) -> list[Sample]:
        """The first table of another name that gives classes."""
        return next((samples for samples in map(self._try, self._others) if labels_of(samples)), [])

    def remark_on_unused(self) -> None:
        for fault in self.faults:
            if not isinstance(fault, NoImagesError) or fault.named:
                self._remark(f"Not using a table: {fault}")
        unused = [file for file in self._of_all + self._others if file not in self._used]
        if unused := [file for file in unused if split_in(file.stem) or self._lists_images(file)]:
            self._remark(f"Not using {listing(unused, 3)}; give a table as the data to use it")

    def _with_listed_splits(self, samples: list[Sample]) -> list[Sample]:
        """Divided by a second table, such as splits.csv beside labels.csv."""
        if not samples or self._of_splits or any(each.split for each in samples):
            return samples
        for file in self._of_all:
            if _promises_splits(file) and file not in self._used:
                with suppress(InputError):  # it is then remarked on as unused
                    listed = read_table(file, self.finder, "", self._remark)
                    if splits := {each.source: each.split for each in listed if each.split}:
                        self._used.add(file)
                        return [replace(each, split=splits.get(each.source, "")) for each in samples]
        return samples

    def _with_classes_from_paths(self, samples: list[Sample]) -> list[Sample]:
        """A list of a split may leave its classes to the folders, if these agree with any other table's."""
        known = labels_of(samples)
        blank = [each for each in samples if not each.label and each.pixels is None]
        by_path = labelled_by_path(blank, self.finder.root, (lambda _: None) if known else self._remark)
        if known and not labels_of(by_path) <= known:
            return samples
        return [each for each in samples if each.label or each.pixels is not None] + by_path

    def _try(self, file: Path, split: str = "") -> list[Sample]:
        """Its samples, or none if it is about something else or leaves the class unclear."""
        main = file.suffix.lower() == ".csv" and (file.stem.lower() == "labels" or split == "train")
        try:
            samples = read_table(file, self.finder, split, self._remark)
        except InputError as error:
            match error:
                case NoImagesError():  # labels.csv may name the classes, and test images may be withheld
                    stops = main and error.named
                case UnclearClassError():  # metadata.csv may describe images that lie in class folders
                    stops = main or bool(split)
                case _:
                    stops = main or (bool(split) and file.suffix == ".csv") or self._lists_images(file)
            if stops:
                raise
            if file.suffix != ".txt" or split:
                self.faults.append(error)
            return []
        self._used.add(file)
        return samples

    def _lists_images(self, file: Path) -> bool:
        """Whether a table's first lines mention any of the images."""
        with file.open("rb") as opened:
            cells = _CELL.findall(opened.read(_BYTES_INSPECTED).decode(errors="replace"))
        mentioned = {cell for cell in cells if is_image_name(cell) or len(cell) >= _SHORTEST_ID}
        names = (image.rpartition("/")[2] for image in self.finder.images)
        return any(name in mentioned or name.rpartition(".")[0] in mentioned for name in names)


def root_of_table(table: Path) -> Path:
    """The folder below which its images lie: its own, or the one above `meta/` or `labels/`."""
    return table.parent.parent if table.parent.name.lower() in _TABLE_FOLDERS else table.parent


def has_named_tables(folder: Path) -> bool:
    files = _table_files(folder)
    return bool(_by_split(files)) or any(map(_is_of_all, files))


def _is_of_all(file: Path) -> bool:
    return not split_in(file.stem) and not _OF_LABELS.isdisjoint(words(file.stem))


def _promises_splits(file: Path) -> bool:
    return not {"split", "splits"}.isdisjoint(words(file.stem))


def _table_files(folder: Path) -> list[Path]:
    """labels.csv first, then the plainest names."""

    def is_table(name: str) -> bool:
        return name.lower().endswith(_SUFFIXES) and _OF_OTHER_THINGS.isdisjoint(words(name))

    files = files_in(folder, is_table)
    for subfolder in subfolders(folder):
        if subfolder.name.lower() in _TABLE_FOLDERS:
            files += [file for file in files_in(subfolder, is_table) if split_in(file.stem)]
    return sorted(
        files, key=lambda file: (file.name.lower() != "labels.csv", len(file.stem), file.suffix, file)
    )


def _by_split(files: list[Path]) -> dict[str, Path]:
    """One table for each split. "bullet_train.csv" is one only beside "bullet_test.csv"."""
    families: dict[tuple[str, ...], dict[str, Path]] = defaultdict(dict)
    for file in files:
        if split := split_in(file.stem):
            subject = tuple(word for word in other_words(file.stem) if word not in _OF_LABELS)[:1]
            families[subject].setdefault(split, file)
    return families.get(()) or max((each for each in families.values() if len(each) > 1), key=len, default={})
