"""Lists of images as people save them: one path a line, or a table with a column of paths."""

import csv
import io
import json
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import IO, NamedTuple

from cnnreg.errors import InputError
from cnnreg.images import EXTENSIONS, has_image_extension, is_junk

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip", ".parquet")

_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(EXTENSIONS)))})"
_IMAGE_NAME = re.compile(_SUFFIX + r"\Z", re.IGNORECASE)
_IMAGE_CELL = re.compile(
    rf'{_SUFFIX}"?(?:\s*?(?P<separator>[,;\t|])|\s*$)|(?<![\s*]){_SUFFIX}"?(?P<space> )', re.IGNORECASE
)
_SHARD_ENDING = re.compile(rf'(?:{"|".join(map(re.escape, SHARD_SUFFIXES))})(?=[\s",;|]|$)', re.IGNORECASE)
_PATH_END = re.compile(rf"(?:{_SUFFIX}|{'|'.join(map(re.escape, SHARD_SUFFIXES))})(?=\s|$)", re.IGNORECASE)
_NUMBERED = re.compile(r"\s*\d+\s")
_BARE_PATH = re.compile(r"(?=.*[A-Za-z])\S*[/\\]\S*")  # not a title, nor a date
_PATH_COLUMNS = (
    *("filepath", "imagepath", "imgpath", "path", "file", "filename"),
    *("imagefile", "imagename", "image", "img", "photo", "source", "uri", "url"),
    *("filepaths", "filenames", "fname"),
)
_ID_COLUMNS = ("imageid", "imgid", "photoid", "fileid", "idcode", "id", "name", "key")
SEPARATORS = ",;\t|"
_DIGIT = re.compile(r"\d")
_LINES_INSPECTED = 100
_LONGEST_LINE = 1 << 17


class Row(NamedTuple):
    line: int
    path: str  # as written, but with forward slashes; empty if the cell is
    cells: list[str]


def is_image_name(name: str) -> bool:
    """Whether a file's name promises an image. Clutter, such as macOS's `._cat.jpg`, doesn't."""
    return has_image_extension(name) and not is_junk(posixpath.basename(name))


def beside(folder: str, path: str) -> str:
    """Where a listed path leads: a relative one starts from `folder`, which holds the list."""
    if "://" in path:
        return path
    path = path[2:].lstrip("/") if path.startswith("./") else path
    if path.startswith("/") or not folder:
        return path
    return folder + path if folder.endswith("/") else f"{folder}/{path}"  # posixpath.join is slower


class Table:
    """Streams the rows of a UTF-8 list, once. Its first lines settle the layout.

    The header is optional if the paths come first. Titles above it, blank rows and repeats of it are
    dropped. `name` is for messages.
    """

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name = name
        self.header: list[str] = []
        self._separator: str | None = None  # None: a line is one cell, commas and all
        self._lines = _decode(file, name)
        opening = list(islice(self._lines, _LINES_INSPECTED))
        self._start, self.path_column = self._find_layout(opening)
        self._lines = chain(opening[self._start :], self._lines)

    def column(self, names: Iterable[str]) -> int | None:
        return find_column(self.header, names)

    def __iter__(self) -> Iterator[Row]:
        for line, cells in self._split_rows():
            if any(cells) and cells != self.header and not _is_comment(cells):
                path = cells[self.path_column] if self.path_column < len(cells) else ""
                yield Row(line, path.replace("\\", "/"), cells)

    def _find_layout(self, lines: Sequence[str]) -> tuple[int, int]:
        """Set the separator and header; return the first line of data and the column of paths."""
        if not any(map(_IMAGE_CELL.search, lines)):  # then shards show the layout, as images would
            lines = [_SHARD_ENDING.sub(".jpg", line) for line in lines]
        first = next((at for at, line in enumerate(lines) if _IMAGE_CELL.search(line)), len(lines))
        if first == len(lines):
            return self._find_layout_of_ids(lines)
        for at in reversed(range(first)):
            separator = max(SEPARATORS, key=lines[at].count)
            cells = _split(lines[at], separator)
            column = find_column(cells, _PATH_COLUMNS)
            images = _image_columns(lines[first : first + 1], separator)
            if column is None and images and _is_row(lines[at], separator, images[0]):
                continue
            if len(cells) > 1 and images and column not in images and _heads(cells, lines[first], separator):
                if any(find_column(_split(line, separator), _PATH_COLUMNS) in images for line in lines[:at]):
                    continue  # a row of units or notes, below the header
                column = images[0]
            if column is not None:
                self.header, self._separator = cells, separator if len(cells) > 1 else None
                return at + 1, column
        found = _IMAGE_CELL.search(lines[first])
        assert found
        if found["separator"] or not _IMAGE_NAME.search(lines[first].strip().rstrip('"')):
            self._separator = found["separator"] or found["space"]
        if self._separator == " " and all(map(_NUMBERED.match, filter(_IMAGE_CELL.search, lines))):
            raise self._ambiguous(first + 1, "the number in front may be a column or part of the path")
        images = _image_columns([lines[first]], self._separator) if self._separator else []
        column = images[0] if images else 0
        return next((at for at in range(first) if _is_row(lines[at], self._separator, column)), first), column

    def _find_layout_of_ids(self, lines: Sequence[str]) -> tuple[int, int]:
        """The same for a list whose names have no extension."""
        rows = [line for line in lines if line.strip(SEPARATORS + " \n")]
        if not rows:
            return 0, 0
        separator = max(SEPARATORS, key=lambda mark: sum(mark in row for row in rows) + (mark in rows[0]))
        width = len(_split(rows[-1], separator))
        for at, line in enumerate(lines):
            cells = _split(line, separator)
            column = find_column(cells, _ID_COLUMNS if _is_credit(cells) else _PATH_COLUMNS + _ID_COLUMNS)
            if column is not None and not _DIGIT.search(cells[0] if column else ""):
                self.header, self._separator = cells, separator if len(cells) > 1 else None
                return at + 1, column
        if width == 1 or any(len(_split(row, separator)) != width for row in rows):
            return 0, 0
        self._separator = separator
        first, *others = (_split(row, separator)[0] for row in rows)
        if _DIGIT.search(first) or not (others and all(map(_DIGIT.search, others))):
            return 0, 0
        self.header = _split(rows[0], separator)  # in any language: it alone starts with no number
        return lines.index(rows[0]) + 1, 0

    def _split_rows(self) -> Iterator[tuple[int, list[str]]]:
        if self._separator is None:
            for line, text in enumerate(map(str.strip, self._lines), self._start + 1):
                quoted = len(text) > 1 and text[0] == text[-1] == '"'
                yield line, [text[1:-1].replace('""', '"') if quoted else text]
            return
        if self._separator == " ":
            for line, text in enumerate(self._lines, self._start + 1):
                cells = _split(text, " ")
                if len(_PATH_END.findall(text)) > 1 and not text.lstrip().startswith(('"', "#")):
                    raise self._ambiguous(line, f"the path may end with {cells[0]!r} or further on")
                yield line, cells
            return
        reader = csv.reader(self._lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        line = self._start + 1
        try:
            for cells in reader:
                yield line, [cell.strip() for cell in cells]
                line = self._start + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.name}, line {line}: {error}; check its quotation marks") from None

    def _ambiguous(self, line: int, doubt: str) -> InputError:
        return InputError(f"{self.name}, line {line}: {doubt}; separate the columns with commas, not spaces")


class Records(Table):
    """A table of JSON objects or Parquet rows. The first records' keys are the header."""

    def __init__(self, records: Iterable[Mapping[str, object]], name: str) -> None:
        self.name, records = name, iter(records)
        opening = list(islice(records, _LINES_INSPECTED))
        self._records = chain(opening, records)
        self.header = list(dict.fromkeys(key for record in opening for key in record))
        images = (
            [at for at, cell in enumerate(self._cells(opening[0])) if is_image_name(cell)] if opening else []
        )
        column = find_column(self.header, _PATH_COLUMNS + _ID_COLUMNS)
        self.path_column = images[0] if images and column not in images else column or 0

    def _cells(self, record: Mapping[str, object]) -> list[str]:
        return ["" if (value := record.get(key)) is None else str(value).strip() for key in self.header]

    def _split_rows(self) -> Iterator[tuple[int, list[str]]]:
        return ((line, self._cells(record)) for line, record in enumerate(self._records, 1))


def open_table(file: IO[bytes], name: str) -> Table:
    """A list in text or, if its name says so, in JSON Lines."""
    return Records(_json_lines(file, name), name) if name.lower().endswith(".jsonl") else Table(file, name)


def _json_lines(file: IO[bytes], name: str) -> Iterator[dict[str, object]]:
    for line, text in enumerate(_decode(file, name), 1):
        try:
            yield dict(json.loads(text)) if text.strip() else {}
        except ValueError, TypeError, RecursionError:
            raise InputError(f"{name}, line {line} is not a JSON object") from None


def _decode(file: IO[bytes], name: str) -> Iterator[str]:
    text = io.TextIOWrapper(file, encoding="utf-8-sig")
    try:
        for line in iter(partial(text.readline, _LONGEST_LINE), ""):
            if "\0" in line or len(line) == _LONGEST_LINE:
                raise UnicodeError
            yield line
    except UnicodeError:
        raise InputError(f"{name} is not a list in UTF-8 text; save it as CSV UTF-8") from None


def _split(line: str, separator: str) -> list[str]:
    if separator == " " and not (line := line.strip()).startswith('"'):
        # A path may hold spaces too, so it runs to its extension; without one, to the last word.
        end = found.end() if (found := _PATH_END.search(line)) else len(line.rpartition(" ")[0] or line)
        return [line[:end].strip(), *_split_cells(line[end:].strip(), " ")]
    return _split_cells(line, separator)


def _split_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def heading(cell: str) -> str:
    """A column's name in lower case and letters only: "Class ID" is "classid"."""
    return re.sub("[^a-z]", "", cell.casefold())


def find_column(header: Sequence[str], names: Iterable[str]) -> int | None:
    """The column whose `heading` is the first of `names` that is there."""
    headings = list(map(heading, header))
    return next((headings.index(name) for name in names if name in headings), None)


def _is_credit(header: Sequence[str]) -> bool:
    """Whether a "source" or "url" column says only where the images came from, as ids name them."""
    paths = find_column(header, _PATH_COLUMNS)
    credits = paths is not None and heading(header[paths]) in ("source", "uri", "url")
    return credits and find_column(header, _ID_COLUMNS) is not None


def _image_columns(lines: Collection[str], separator: str) -> list[int]:
    return [
        at for line in lines for at, cell in enumerate(_split(line, separator)) if _IMAGE_NAME.search(cell)
    ]


def _heads(cells: Sequence[str], first_row: str, separator: str) -> bool:
    """Whether `cells` fit as a header, in whatever language. A title fills one cell; a header, several."""
    return len(cells) == len(_split(first_row, separator)) and sum(map(bool, cells)) > 1


def _is_row(line: str, separator: str | None, column: int) -> bool:
    """Whether a line above the first image names a shard or another file, and so is no title or header."""
    cells = _split(line, separator)[column : column + 1] if separator else [line.strip().strip('"')]
    return any(cell.lower().endswith(SHARD_SUFFIXES) or _BARE_PATH.fullmatch(cell) for cell in cells)


def _is_comment(cells: Sequence[str]) -> bool:
    return cells[0].startswith("#") and not any(map(_IMAGE_NAME.search, cells))
