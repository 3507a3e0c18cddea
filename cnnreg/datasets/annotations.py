"""Tables that list images with their classes: CSV, text, JSON Lines or Parquet."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from cnnreg.datasets.arrays import is_pixel_table, read_pixel_table
from cnnreg.datasets.columns import Classes, Columns
from cnnreg.datasets.finding import ImageFinder, lead_to_files
from cnnreg.datasets.folders import labelled_by_file_name
from cnnreg.datasets.names import class_of, is_container, other_words, split_in, words
from cnnreg.datasets.parquet import parquet_records
from cnnreg.datasets.samples import Remark, Sample, as_text
from cnnreg.errors import InputError
from cnnreg.tables import Records, Row, Table, beside, is_image_name, open_table

Labels = Sequence[Sequence[str]]  # each row's classes


class NoImagesError(InputError):
    """None of a table's rows leads to an image. `named` if they are names of image files all the same."""

    def __init__(self, message: str, named: bool) -> None:
        super().__init__(message)
        self.named = named


def read_table(path: Path, finder: ImageFinder, split: str, remark: Remark) -> list[Sample]:
    """A sample for each row, in `split` unless a column says otherwise. Its label may be empty."""
    if is_pixel_table(path):
        return [replace(each, split=each.split or split) for each in read_pixel_table(path, remark)]
    table, rows = _load(path)
    columns = _columns(table, rows)
    try:
        splits = columns.take_splits(remark) or [split] * len(rows)
        classes = columns.classes()
    except InputError:
        # A table of something else has no such fault.
        _locate(path, rows, [split] * len(rows), [], finder)
        raise
    labels = classes.labels if classes else [[] for _ in rows]
    sources = _locate(path, rows, splits, labels, finder)
    if not any(splits) and not split_in(path.stem):
        splits = _splits_of_folders(sources, finder.root)
    if classes and classes.guess and "metadata" in words(path.stem) and _lie_in_class_folders(sources):
        remark(f"Not using the column {classes.guess!r} of {path}; if it holds the classes, head it 'class'")
        classes, labels = None, [[] for _ in rows]
    if classes:
        _check_blanks(path, rows, classes, splits)
    numbers = classes.numbers if classes else {}
    # -1 marks test images whose classes are secret, unless it is one class among others.
    secret = all(row == ["-1"] for row, each in zip(labels, splits, strict=True) if each == "test")
    return [
        Sample(source, "" if secret and each == "test" else label, number=numbers.get(label), split=each)
        for source, row_labels, each in zip(sources, labels, splits, strict=True)
        for label in row_labels or [""]
    ]


def find_listed(table: Table, rows: Sequence[Row], finder: ImageFinder, split: str) -> list[str | None]:
    """Each row's image, for work that needs no classes. Splits and classes still tell namesakes apart."""
    splits, classes = [split] * len(rows), None
    with suppress(InputError):
        columns = _columns(table, rows)
        splits = columns.take_splits(lambda _: None) or splits
        classes = columns.classes()
    return _find(table.name, rows, splits, classes.labels if classes else [], finder, moved=False)


def labelled_by_path(samples: Sequence[Sample], root: Path, remark: Remark) -> list[Sample]:
    """For a list without classes: each image's folder gives its class, or else its name does."""
    folders = [posixpath.dirname(sample.source) for sample in samples]
    labels = {
        folder: "" if Path(folder) == root or is_container(name) else class_of(as_text(name))
        for folder in set(folders)
        for name in [posixpath.basename(folder)]
    }
    if not any(labels.values()):
        return labelled_by_file_name(samples, remark)
    return [replace(sample, label=labels[folder]) for sample, folder in zip(samples, folders, strict=True)]


def cell_of(row: Row, column: int) -> str:
    return " ".join(row.cells[column].split()) if column < len(row.cells) else ""


def _load(path: Path) -> tuple[Table, list[Row]]:
    if path.suffix.lower() == ".parquet":
        records = Records(parquet_records(path), str(path))
        return records, list(records)
    with path.open("rb") as file:
        table = open_table(file, str(path))
        return table, list(table)


def _columns(table: Table, rows: Sequence[Row]) -> Columns:
    width = len(table.header) or max((len(row.cells) for row in rows), default=0)
    for row in rows:
        if any(row.cells[width:]):
            raise InputError(
                f"{table.name}, line {row.line} has more cells than the header; "
                "put quotes around a cell with commas"
            )
    others = [at for at in range(width) if at != table.path_column]
    return Columns(
        table.name,
        [table.header[at] if table.header else "" for at in others],
        [[cell_of(row, at) for row in rows] for at in others],
        lambda at: f"{table.name}, line {rows[at].line}",
    )


def _splits_of_folders(sources: Sequence[str], root: Path) -> list[str]:
    """Where one table lists both `train/` and `valid/`, those folders divide it."""
    tops = [source.removeprefix(f"{root}/").partition("/")[0] for source in sources]
    splits = {top: split_in(top) if is_container(top) and not is_image_name(top) else "" for top in set(tops)}
    return [splits[top] for top in tops] if len(set(splits.values()) - {""}) > 1 else [""] * len(sources)


def _lie_in_class_folders(sources: Sequence[str]) -> bool:
    """Whether their folders' names differ in more than a number or a split."""
    folders = {posixpath.basename(posixpath.dirname(source)) for source in sources}
    return len(set(map(other_words, folders)) - {()}) > 1


def _check_blanks(path: Path, rows: Sequence[Row], classes: Classes, splits: Sequence[str]) -> None:
    """Refuse a forgotten class. In a split that has none at all, they are withheld."""
    labelled = {split for split, each in zip(splits, classes.labels, strict=True) if each}
    for at in classes.blanks:
        if splits[at] in labelled:
            raise InputError(f"{path}, line {rows[at].line} has no class; fill it in or remove it")


def _find(
    table: str, rows: Sequence[Row], splits: Sequence[str], labels: Labels, finder: ImageFinder, moved: bool
) -> list[str | None]:
    """Each row's file, searched for split by split. `labels` may be empty."""
    by_split, found = defaultdict(list), dict[int, str | None]()
    for at, split in enumerate(splits):
        by_split[split].append(at)
    for split, group in by_split.items():
        classes = [labels[at][0] if labels[at] else "" for at in group] if labels else ()
        files = finder.find(table, [rows[at].path for at in group], split, classes, moved=moved)
        found |= zip(group, files, strict=True)
    return [found[at] for at in range(len(rows))]


def _locate(
    path: Path, rows: Sequence[Row], splits: Sequence[str], labels: Labels, finder: ImageFinder
) -> list[str]:
    """Each row's file. A few may be missing, and are reported when they are read."""
    folder, names = str(path.parent), [row.path for row in rows]
    found: dict[int, str | None] = {}
    if rows and not lead_to_files(folder, names):
        found = dict(enumerate(_find(str(path), rows, splits, labels, finder, moved=True)))
        if not any(found.values()):
            packed = "; unpack the archives there" * any(finder.root.glob("*.zip"))
            raise NoImagesError(
                f"the images that {path} lists, such as {names[0]!r}, are not in {finder.root}{packed}",
                named=is_image_name(names[0]),
            )
    sources = [found.get(at) or beside(folder, name) for at, name in enumerate(names)]
    ids = bool(found) and not any(map(is_image_name, names))
    for row, source in zip(rows, sources, strict=True):
        if not row.path:
            raise InputError(f"{path}, line {row.line} has no file; fill it in or remove it")
        if not (is_image_name(source) or Path(source).is_file() or (ids and not row.path.isalpha())):
            raise InputError(
                f"{path}, line {row.line}: {row.path!r} is not an image file; correct or remove the line"
            )
    return sources
