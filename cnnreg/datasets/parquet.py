"""Parquet files of encoded images, as Hugging Face stores data sets."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cnnreg.datasets.columns import CLASS_COLUMNS, Columns
from cnnreg.datasets.expansion import ExpansionLimit
from cnnreg.datasets.labels import told_apart
from cnnreg.datasets.samples import Remark, Sample, Span
from cnnreg.datasets.spool import Spool
from cnnreg.errors import InputError, UsageError, first_line, listing
from cnnreg.tables import find_column

_IMAGE_COLUMNS = ("image.bytes", "image", "img.bytes", "img", "jpg", "bytes", "content", "data")
_NAME_COLUMNS = ("path", "file", "filename", "file_name", "name", "key", "id")
_BATCH_ROWS, _BATCH_BYTES = 32, 16 * 2**20
_LFS_POINTER = b"version https://git-lfs"

Cells = tuple[str | None, ...]


class ImageTable:
    """The images of an open Parquet file. `column` picks them where several columns hold bytes."""

    def __init__(self, file: Any, name: str, column: str | None = None) -> None:
        self._name = name
        self.file = pq.ParquetFile(file, buffer_size=16 * 2**20, pre_buffer=False)
        self.schema = self.file.schema_arrow.empty_table().flatten().schema
        self.images = _image_column(self.schema, name, column)  # None if no column holds bytes
        candidates = ((self.images or "").removesuffix("bytes") + "path", *_NAME_COLUMNS)
        self.names = next(
            (each for each in candidates if each in self.schema.names and each != self.images), None
        )

    def rows(self, keep: Sequence[str] = ()) -> Iterator[tuple[str, bytes, Cells]]:
        """Each image's name or else the number of its row, its content, and its cells to keep."""
        if missing := [name for name in keep if name not in self.plain_columns]:
            raise UsageError(
                f"{self._name} has no column {missing[0]!r}; it has {listing(self.plain_columns)}"
            )
        wanted, number = list(dict.fromkeys(filter(None, [self.images, self.names, *keep]))), 0
        class_names = _class_names(self.file.schema_arrow)
        for batch in self.file.iter_batches(self._batch_rows(), columns=wanted, use_threads=False):
            columns = pa.Table.from_batches([batch]).flatten().to_pydict()
            kept = [[_as_cell(cell, class_names.get(name, {})) for cell in columns[name]] for name in keep]
            for at, content in enumerate(columns[self.images]):
                name = columns[self.names][at] if self.names else None
                yield (
                    str(number + at if name is None else name),
                    content or b"",
                    tuple(each[at] for each in kept),
                )
            number += len(batch)

    @property
    def plain_columns(self) -> list[str]:
        """Those that hold neither bytes nor vectors."""
        return [field.name for field in self.schema if not _is_binary(field.type) and not _is_vector(field)]

    def _batch_rows(self) -> int:
        """How many rows to read at once: fewer where they are large."""
        groups = map(self.file.metadata.row_group, range(self.file.metadata.num_row_groups))
        row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
        return int(min(_BATCH_ROWS, 1 + _BATCH_BYTES // (1 + row_bytes)))


def holds_images(path: Path) -> bool:
    with _opened(path) as table:
        return table.images is not None


def parquet_records(path: Path) -> list[dict[str, object]]:
    with _opened(path) as table:
        return list(table.file.read().flatten().to_pylist())


def read_parquet(path: Path, spool: Spool, remark: Remark) -> list[Sample]:
    """Reads the names and classes. The images go to the spool when the first of them is wanted."""
    with _opened(path) as table:
        class_names, rows = _class_names(table.file.schema_arrow), table.file.metadata.num_rows
        cells = table.file.read(table.plain_columns, use_threads=False).flatten().to_pydict()
        names = cells.pop(table.names, [None] * rows)
    if class_names and find_column(list(cells), CLASS_COLUMNS) is None:
        cells["label"] = cells.pop(next(iter(class_names)))
        class_names = {"label": next(iter(class_names.values()))}
    text = [["" if cell is None else str(cell).strip() for cell in column] for column in cells.values()]
    columns = Columns(str(path), list(cells), text, lambda row: f"{path}, row {row}")
    splits, classes = columns.take_splits(remark) or [""] * rows, columns.classes()
    class_column = find_column(list(cells), CLASS_COLUMNS)
    named = {} if class_column is None else class_names.get(list(cells)[class_column], {})

    def class_and_number(label: str) -> tuple[str, int | None]:
        if label == "-1":  # how Hugging Face marks the rows of a test set whose classes are secret
            return "", None
        if named and label.isdigit():
            if int(label) not in named:
                raise InputError(f"{path} has a row of class {label}, but names only {len(named)} classes")
            return named[int(label)], int(label)
        return label, classes.numbers.get(label) if classes else None

    images, samples = _SpooledImages(path, spool), []
    for row, name in enumerate(names):
        source, member = f"{path}::{row if name is None else name}", partial(images.span, row)
        for label, number in map(class_and_number, (classes and classes.labels[row]) or [""]):
            samples.append(Sample(source, label, member=member, number=number, split=splits[row]))
    return samples


class _SpooledImages:
    def __init__(self, path: Path, spool: Spool) -> None:
        self._path, self._spool, self._spans = path, spool, list[Span]()
        self._limit = ExpansionLimit(path)  # kept, so that a refused file is not spooled again for each row

    def span(self, row: int) -> Span:
        with self._spool.lock:
            if not self._spans:
                with _opened(self._path) as table:
                    self._spans = [self._spool.add(content, self._limit) for _, content, _ in table.rows()]
        return self._spans[row]


@contextmanager
def _opened(path: Path) -> Iterator[ImageTable]:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InputError(f"{path} is only a pointer of Git LFS; run `git lfs pull`")
        try:
            yield ImageTable(file, str(path))
        except UsageError as error:  # only `score` has the option that it advises
            raise InputError(f"{str(error).partition(';')[0]}; call the images' column 'image'") from None
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{path} is damaged or cut short: {first_line(error)}") from None


def _class_names(schema: pa.Schema) -> dict[str, dict[int, str]]:
    """For each of Hugging Face's ClassLabel columns, the names that its numbers stand for."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            column: told_apart(dict(enumerate(map(str, feature["names"]))))
            for column, feature in features.items()
            if "names" in feature and column in schema.names
        }
    except TypeError, KeyError, ValueError:
        return {}


def _as_cell(value: Any, class_names: Mapping[int, str]) -> str | None:
    return None if value is None else class_names.get(value, str(value)) if class_names else str(value)


def _is_binary(kind: pa.DataType) -> bool:
    return kind in (pa.binary(), pa.large_binary(), pa.binary_view())


def _is_vector(field: pa.Field) -> bool:
    return bool(pa.types.is_nested(field.type)) and find_column([field.name], CLASS_COLUMNS) is None


def _image_column(schema: pa.Schema, name: str, column: str | None) -> str | None:
    binary: list[str] = [field.name for field in schema if _is_binary(field.type)]
    if not binary or (len(binary) == 1 and not column):
        return binary[0] if binary else None
    for wanted in (column, f"{column}.bytes") if column else _IMAGE_COLUMNS:
        if wanted in binary:
            return wanted
    raise UsageError(f"{name} has bytes in {listing(binary)}; name the images with --column")
