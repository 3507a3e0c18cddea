"""Recognising how a file or folder is laid out, and handing it to the reader of that layout."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cnnreg.datasets.annotations import labelled_by_path, read_table
from cnnreg.datasets.archives import unpacked
from cnnreg.datasets.arrays import is_array_name, read_array_folder, reader_of
from cnnreg.datasets.finding import ImageFinder
from cnnreg.datasets.folder_tables import FolderTables, has_named_tables, root_of_table
from cnnreg.datasets.folders import (
    files_below,
    files_in,
    labelled_by_file_name,
    read_class_folder,
    subfolders,
)
from cnnreg.datasets.names import is_container, is_overlay, other_words, split_in, words
from cnnreg.datasets.naming import with_class_names
from cnnreg.datasets.parquet import holds_images, read_parquet
from cnnreg.datasets.published import read_published
from cnnreg.datasets.samples import Remark, Sample, as_text, labels_of
from cnnreg.datasets.spool import Spool
from cnnreg.datasets.webdataset import TAR_SUFFIXES, is_webdataset, read_tar
from cnnreg.errors import InputError, listing
from cnnreg.tables import SHARD_SUFFIXES, is_image_name

# Folders beside `train/` that hold neither a class nor a split.
_SPARE = frozenset({"unlabeled", "unlabelled", "unknown", "pred", "predict", "prediction", "sample", "extra"})


class LayoutReader:
    """Reads one data set into samples, with and without classes. No image is opened.

    Without `name_classes`, numbered classes keep their numbers.
    """

    def __init__(self, remark: Remark, *, name_classes: bool = True) -> None:
        self._name_classes = name_classes
        self._said, self._remark = set[str](), remark
        # Of tables that were passed over. The first is the cause if no classes are found.
        self.faults: list[InputError] = []
        self._tables = set[Path]()  # that have been read

    @cached_property
    def _spool(self) -> Spool:
        return Spool()

    def remark(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self._remark(message)

    def read(self, paths: Sequence[Path]) -> list[Sample]:
        """One file or folder, or the files of a brace range."""
        first = paths[0]
        if len(paths) > 1:
            samples = self._read_several(paths)
        else:
            samples = self._read_folder(first) if first.is_dir() else self._read_file(first)
        # One split's numbers must get the names that they have in the whole data set.
        home = first if first.is_dir() else first.parent
        for folder in [home, home / ".."][: 2 if is_container(home.resolve().name) else 1]:
            samples = self._named(samples, folder)
        return samples

    def _named(self, samples: list[Sample], folder: Path) -> list[Sample]:
        return with_class_names(samples, folder, self._tables, self.remark) if self._name_classes else samples

    def _read_file(self, file: Path, alone: bool = True) -> list[Sample]:
        name = file.name.lower()
        if read_arrays := reader_of(file):
            return read_arrays(file)
        if name.endswith(".parquet") and holds_images(file):
            return read_parquet(file, self._spool, self.remark)
        if name.endswith(TAR_SUFFIXES) and (not alone or is_webdataset(file)):
            return read_tar(file, self._spool)
        if name.endswith((*TAR_SUFFIXES, ".zip")):
            return self._read_folder(unpacked(file, self.remark))
        if is_image_name(name):
            return [Sample(str(file), "")]
        root = root_of_table(file)
        samples = read_table(file, ImageFinder(root), "", self.remark)
        self._tables.add(file)
        return samples if labels_of(samples) else labelled_by_path(samples, root, self.remark)

    def _read_several(self, paths: Sequence[Path]) -> list[Sample]:
        """Shards, which their names divide if they mention different splits."""
        splits = [split_in(path.name.partition(".")[0]) or split_in(path.parent.name) for path in paths]
        if any(splits) and not all(splits):
            self.remark(f"Taking {paths[splits.index('')]} for training images, as its name gives no split")
        return [
            sample
            for path, split in zip(paths, splits, strict=True)
            for sample in _in_split(
                self._read_folder(path) if path.is_dir() else self._read_file(path, alone=False),
                split if len(set(splits)) > 1 else "",
            )
        ]

    def _read_folder(self, folder: Path, in_split: bool = False) -> list[Sample]:
        samples = (
            read_published(folder)
            or read_array_folder(folder, self.remark)
            or self._read_with_tables(folder, in_split)
        )
        return self._named(samples, folder)

    def _read_with_tables(self, folder: Path, in_split: bool) -> list[Sample]:
        """By the tables whose names promise classes or splits; else by folders; else by any other table."""
        tables = FolderTables(folder, self._tables, self.remark)
        listed, samples = tables.read_named(), []
        if tables.faults and any(folder.glob("*.zip")) and not tables.finder.images:
            raise tables.faults[0]
        if not labels_of(listed):
            samples = self._read_structure(folder, in_split)
            listed = [] if labels_of(samples) else tables.read_any_other()
        if listed:
            self._remark_on_other_folders(listed)
            samples = listed + self._unlisted(folder, listed, tables.finder, in_split)
        self.faults += tables.faults
        tables.remark_on_unused()
        return samples

    def _remark_on_other_folders(self, listed: Sequence[Sample]) -> None:
        labels = labels_of(listed)
        moved = [
            each
            for each in listed
            if each.label and _folder_of(each) in labels and _folder_of(each) != each.label
        ]
        if moved:
            self.remark(
                f"Following the table for {len(moved):,} images that lie in another class's folder, "
                f"such as {moved[0].source}, which it calls {moved[0].label!r}"
            )

    def _unlisted(
        self, folder: Path, listed: list[Sample], finder: ImageFinder, in_split: bool
    ) -> list[Sample]:
        """The splits that no table has, from their folders. Other images outside the tables are left out."""
        sources, known = {str(Path(each.source)) for each in listed}, labels_of(listed)
        covered = {each.split or "train" for each in listed if each.label}
        if "train" in covered:
            others = self._read_splits(each for each in subfolders(folder) if _is_other_split(each, covered))
        else:
            others = self._read_structure(folder, in_split)
        others = [
            each for each in others if each.source not in sources and (each.split or "train") not in covered
        ]
        if labels_of(others).isdisjoint(known):
            others = [replace(each, label="") for each in others if each.split]
        sources.update(each.source for each in others)
        left = [
            file
            for file in finder.images
            if file.removeprefix("./") not in sources
            and not any(map(is_overlay, Path(file).relative_to(folder).parts[:-1]))
        ]
        if left:
            self.remark(f"Leaving out {len(left):,} images that no table lists, such as {left[0]}")
        return others

    def _read_structure(self, folder: Path, in_split: bool) -> list[Sample]:
        """By its subfolders, or by its own shards or images."""
        folders = [each for each in subfolders(folder) if _holds_data(each)]
        loose = [Sample(str(file), "") for file in files_in(folder, is_image_name)]
        shards = [
            file for file in files_in(folder, _is_packed) if file.suffix != ".parquet" or holds_images(file)
        ]
        if shards and not folders and not loose:
            if len(shards) > 1 and (npz := [file for file in shards if file.suffix == ".npz"]):
                raise _several_data_sets(folder, npz)
            return self._read_several(shards) if len(shards) > 1 else self._read_file(shards[0])
        if shards:
            self.remark(f"Not using {listing(shards, 3)}; give a shard or archive as the data to use it")
        if not folders:
            return labelled_by_file_name(loose, self.remark)
        return self._read_subfolders(folder, folders, in_split) + loose

    def _read_subfolders(self, parent: Path, folders: list[Path], in_split: bool) -> list[Sample]:
        """They may be splits, wrap the data set, or be classes."""
        unmasked = [each for each in folders if not is_overlay(each.name) or other_words(each.name)[1:]]
        if unmasked and all(is_container(each.name) for each in unmasked):  # among classes, mask/ is one
            folders = unmasked
        if splits := _splits_among(parent, folders):
            if spare := [each for each in folders if each not in splits]:
                self.remark(f"Not using {listing(spare, 5)}, beside the splits")
            return self._read_splits(splits)
        if len(folders) == 1 and _is_wrapper(folders[0], in_split):
            return self._read_folder(folders[0], in_split)
        if all(is_container(each.name) for each in folders):
            return self._read_splits(folders)
        held_out = [each for each in folders if _holds_out(each, folders)]
        if wrappers := [each for each in folders if each not in held_out and _holds_classes(each)]:
            if len(wrappers) > 1:
                raise _several_data_sets(parent, wrappers)
            spare = [each for each in folders if each not in wrappers]
            self.remark(f"Not using {listing(spare, 5)}, beside the data set in {wrappers[0]}")
            return self._read_folder(wrappers[0], in_split)
        return self._read_classes(
            parent, [each for each in folders if each not in held_out]
        ) + self._read_splits(held_out)

    def _read_classes(self, parent: Path, folders: Sequence[Path]) -> list[Sample]:
        classes = {each: read_class_folder(each) for each in folders}
        if packed := [each for each, samples in classes.items() if not samples]:
            if len(packed) == len(folders):
                raise _several_data_sets(parent, packed)
            self.remark(f"Not using the shards or archives in {listing(packed, 3)}")
        for folder in folders:
            if is_container(folder.name) and folder.name.lower() != "train":  # which is also a vehicle
                self.remark(f"Taking {folder} for a class; if it is none, move it elsewhere")
        return [sample for samples in classes.values() for sample in samples]

    def _read_splits(self, folders: Iterable[Path]) -> list[Sample]:
        return [
            sample
            for folder in folders
            for sample in _in_split(self._read_folder(folder, in_split=True), split_in(folder.name))
        ]


def _in_split(samples: list[Sample], split: str) -> list[Sample]:
    """Rows that a training folder's own table holds out stay held out."""
    if not split:
        return samples
    return [each if each.split and split == "train" else replace(each, split=split) for each in samples]


def _folder_of(sample: Sample) -> str:
    return sample.source.rpartition("/")[0].rpartition("/")[2]


def _is_packed(name: str) -> bool:
    return name.lower().endswith((*SHARD_SUFFIXES, ".npz"))


def _holds_data(folder: Path) -> bool:
    found = files_below(folder, lambda name: is_image_name(name) or _is_packed(name) or is_array_name(name))
    return any(found)


def _is_other_split(folder: Path, covered: set[str]) -> bool:
    return is_container(folder.name) and split_in(folder.name) not in ("", *covered) and _holds_data(folder)


def _is_wrapper(folder: Path, in_split: bool) -> bool:
    """Whether a folder's only subfolder holds the data set, rather than its one class."""
    if is_container(folder.name) or folder.name == folder.parent.name or not any(files_below(folder)):
        return True
    if in_split:  # test/unknown/ is there because Keras needs a subfolder
        return folder.name.lower() in _SPARE
    if has_named_tables(folder):
        return True
    inner = subfolders(folder)
    structured = len(inner) > 1 or any(is_container(each.name) or subfolders(each) for each in inner)
    return structured and not files_in(folder, is_image_name)


def _holds_out(folder: Path, siblings: Sequence[Path]) -> bool:
    """Whether it is a `val/` or `test/` among class folders, with the same classes inside."""
    if not is_container(folder.name) or split_in(folder.name) not in ("val", "test"):
        return False
    return not {each.name for each in subfolders(folder)}.isdisjoint(each.name for each in siblings)


def _holds_classes(folder: Path) -> bool:
    """Whether it is too much of a data set to be a class: a `data/` or a `train/` of class folders."""
    inner = subfolders(folder)
    if is_container(folder.name) and not split_in(folder.name):
        return len(inner) > 1 and not files_in(folder, is_image_name)
    return any(each.name.lower() == "train" and len(subfolders(each)) > 1 for each in inner)


def _splits_among(parent: Path, folders: Sequence[Path]) -> list[Path]:
    """The folders that are splits. Beside `bus/` and `car/`, a lone `train/` is a class."""
    families = defaultdict(list)
    for folder in folders:
        if split_in(folder.name):
            families[other_words(folder.name)].append(folder)
    for _, family in sorted(families.items()):
        if len({split_in(folder.name) for folder in family}) > 1:
            both = [folder for folder in family if folder.name.lower() == "trainval"]
            has_train = any(split_in(folder.name) == "train" for folder in family if folder not in both)
            return [folder for folder in family if not (has_train and folder in both)]
    plain = families.get((), [])
    if len(plain) != 1 or files_in(plain[0], is_image_name):
        return []
    others = [folder for folder in folders if folder not in plain]
    if not any(files_below(plain[0])) or all(_SPARE.intersection(words(each.name)) for each in others):
        return plain
    if split_in(plain[0].name) == "train" and len(subfolders(plain[0])) > 1:
        raise InputError(
            f"{parent} seems to be divided ({listing(as_text(each.name) for each in folders)}): name its "
            "parts train, val and test, each with class folders, or give one part. "
            "If these are classes, list their images in a CSV"
        )
    return []


def _several_data_sets(folder: Path, found: Sequence[Path]) -> InputError:
    return InputError(f"{folder} holds several data sets ({listing(each.name for each in found)}); give one")
