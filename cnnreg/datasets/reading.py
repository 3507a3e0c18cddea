"""From the DATA argument to samples."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from cnnreg.datasets.idx import IMAGES_FILE, read_idx
from cnnreg.datasets.samples import Dataset, Sample
from cnnreg.errors import InputError, NotFoundError, listing
from cnnreg.images import is_junk
from cnnreg.tables import Row, Table, beside, is_image_name

PARTS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
CLASS_COLUMNS = (
    *("class", "label", "classname", "labelname", "category"),
    *("synset", "wnid", "classid", "classindex", "labelid", "target"),
)
_LAYOUTS = "give a folder of class folders, a CSV of file and class, or a folder of IDX files"

Parts = dict[str, list[Sample]]


def open_dataset(
    path: Path, remark: Callable[[str], None] = lambda _: None, *, for_evaluation: bool = False
) -> Dataset:
    """List labelled images, in a fixed order. No image file is opened."""
    parts = _read(path)
    if not any(parts.values()):
        raise InputError(f"{path} holds no labelled images; {_LAYOUTS}")
    no_class = [sample for samples in parts.values() for sample in samples if sample.label == "_none"]
    parts = {part: [each for each in samples if each.label != "_none"] for part, samples in parts.items()}
    return Dataset(**{"train": [], **parts}, no_class=no_class)


def open_images(path: Path, remark: Callable[[str], None] = lambda _: None) -> list[Sample]:
    """For work that needs no classes: a data set's training images, or all the images under a folder."""
    if not path.is_dir() or _labels_file(path) or _idx_files(path) or _part_entries(path):
        dataset = open_dataset(path)
        return dataset.train or dataset.for_evaluation
    samples = [Sample(file, "") for file in _image_files(path)]
    if not samples:
        raise InputError(f"{path} holds no images")
    return samples


def data_name(path: Path) -> str:
    """What to call the data in a record that others will see: "birds" or "birds/test", not its whole path."""
    path = path.resolve()
    vague = path.stem.lower() in (*PARTS, "labels")
    return _as_text(f"{path.parent.name}/{path.name}" if vague else path.name)


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")


def _read(path: Path) -> Parts:
    if not path.exists():
        raise NotFoundError(f"{path} does not exist; {_LAYOUTS}")
    if not path.is_dir():
        return {"train": read_idx(path)} if IMAGES_FILE.fullmatch(path.name) else _read_table(path)
    if labels_file := _labels_file(path):
        return _read_table(labels_file)
    if entries := _idx_files(path) or _part_entries(path):
        return {
            part: [sample for samples in _read(entry).values() for sample in samples]
            for part, entry in entries.items()
        }
    classes = {folder: files for folder in _subfolders(path) if (files := list(_image_files(folder)))}
    if parts := _parts_among(classes):
        raise InputError(
            f"{path} seems to be divided ({listing(_as_text(folder.name) for folder in parts)}): name its "
            "parts train, val and test, each with class folders, or give one part. "
            "If these are classes, list their images in a CSV"
        )
    return {
        "train": [Sample(file, _as_text(folder.name)) for folder, files in classes.items() for file in files]
    }


def _parts_among(classes: dict[Path, list[str]]) -> list[Path]:
    """Parts that would pass for classes: `seg_train` and `seg_test`, or a `train` of class folders."""
    alike: dict[tuple[str, ...], dict[str, Path]] = defaultdict(dict)
    for folder, files in classes.items():
        words = re.findall(r"[^\W\d_]+", folder.name.lower())
        rest = tuple(word for word in words if word not in PARTS)
        if part := next((PARTS[word] for word in words if word in PARTS), None):
            alike[rest][part] = folder
        if part == "train" and not rest and len(_subfolders(folder)) > 1 and Path(files[0]).parent != folder:
            return list(classes)
    return next((list(parts.values()) for parts in alike.values() if len(parts) > 1), [])


def _labels_file(folder: Path) -> Path | None:
    return min((file for file in folder.iterdir() if file.name.lower() == "labels.csv"), default=None)


def _idx_files(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in sorted(folder.iterdir()):
        if (name := IMAGES_FILE.fullmatch(file.name)) and file.is_file():
            part = PARTS.get(name["part"].rpartition("-")[2], "train")
            first = found.setdefault(part, file)
            if not first.name.startswith(f"{name['part']}-images"):
                raise InputError(f"{first} and {file} are different data sets; give each its own folder")
    return found


def _part_entries(folder: Path) -> dict[str, Path]:
    """`train/`, `val/` and `test/`, or CSVs with those names."""
    subfolders = _subfolders(folder)
    found = {
        PARTS[entry.name.lower()]: entry
        for entry in subfolders
        if entry.name.lower() in PARTS and (_subfolders(entry) or _labels_file(entry))
    }
    if len(found) == 1 and any(entry.name.lower() not in PARTS for entry in subfolders):
        found = {}  # "train" beside "bus" and "car" is a class
    tables = (file for file in sorted(folder.iterdir()) if file.suffix.lower() == ".csv")
    return found | {PARTS[file.stem.lower()]: file for file in tables if file.stem.lower() in PARTS}


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or is_junk(name)


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return sorted(Path(entry) for entry in entries if entry.is_dir() and not _is_clutter(entry.name))


def _image_files(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[str]:
    if folder.resolve() in above:  # a symbolic link that loops
        return
    with os.scandir(folder) as entries:
        yield from sorted(entry.path for entry in entries if is_image_name(entry.name) and not entry.is_dir())
    for subfolder in _subfolders(folder):
        yield from _image_files(subfolder, above | {folder.resolve()})


def _read_table(path: Path) -> Parts:
    parts: Parts = {}
    with path.open("rb") as file:
        table = Table(file, str(path))
        class_column, part_column = table.column(CLASS_COLUMNS), table.column(["split"])
        for row in table:
            where = f"{path}, line {row.line}"
            if table.header and any(row.cells[len(table.header) :]):
                raise InputError(
                    f"{where} has more cells than the header; put quotes around a cell with commas"
                )
            label = (
                _only_other_cell(table, row, where) if class_column is None else cell_of(row, class_column)
            )
            if not (row.path and label):
                raise InputError(f"{where} has no {'class' if row.path else 'file'}; fill it in or remove it")
            part = "train" if part_column is None else cell_of(row, part_column).lower()
            if part not in PARTS:
                raise InputError(f"{where} has the split {part!r}; use train, val or test")
            source = beside(str(path.parent), row.path)
            if not (is_image_name(source) or Path(source).is_file()):
                raise InputError(f"{where}: {row.path!r} is not an image file; correct or remove the line")
            parts.setdefault(PARTS[part], []).append(Sample(source, label))
    return parts


def cell_of(row: Row, column: int) -> str:
    return re.sub(r"\s+", " ", row.cells[column]) if column < len(row.cells) else ""


def _only_other_cell(table: Table, row: Row, where: str) -> str:
    others = [at for at, cell in enumerate(row.cells) if cell and at != table.path_column]
    if len(others) > 1:
        candidates = listing(repr(row.cells[at]) for at in others)
        raise InputError(
            f"{where}: which of {candidates} is the class? Save a CSV with columns headed 'file' and 'class'"
        )
    return cell_of(row, others[0]) if others else ""
