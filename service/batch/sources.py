"""Listing what the user named: a folder, a glob, a brace range, a list or one file, always in one order."""

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import msgspec

from cnnreg.datasets.annotations import find_listed
from cnnreg.datasets.finding import ImageFinder, lead_to_files
from cnnreg.datasets.folder_tables import root_of_table
from cnnreg.datasets.names import split_in
from cnnreg.datasets.parquet import Cells
from cnnreg.datasets.samples import Remark, as_text
from cnnreg.datasets.webdataset import expand_braces
from cnnreg.errors import NotFoundError, UsageError, listing
from cnnreg.images import has_image_extension, is_junk
from cnnreg.service.batch.large_files import open_large
from cnnreg.service.batch.shards import is_shard
from cnnreg.storage import S3, Stat, locate, store_for
from cnnreg.storage.globs import WILDCARD, compile_glob
from cnnreg.tables import Row, Table, beside, is_image_name, open_table

_WILDCARD_OR_BRACES = re.compile(rf"{WILDCARD.pattern}|\{{[^{{}}]*(,|\.\.)")
_ROWS_INSPECTED = 100  # at the start of a list, to tell paths from ids or bare names


class File(msgspec.Struct, frozen=True, gc=False):
    """An image or a shard."""

    name: str  # as the output shows it
    path: str
    stat: Stat | None  # a list's images have none: asking would double the requests to S3
    unlisted: bool = False  # it stands for a subfolder that may not be listed, and its name ends in a slash
    cells: Cells = ()  # of its row in a list, in the columns to keep


class Location:
    """Where a source is: one file, or a `pattern` below a `root` folder."""

    def __init__(self, typed: str) -> None:
        if not typed:
            raise UsageError("the source is empty; name a folder, a glob, a list or a shard")
        typed = typed.removeprefix("./").rstrip("/") or typed[0]
        self.name, self.path = as_text(typed), locate(typed)
        self.store = store_for(self.path)
        self.stat = self.store.stat(self.path)
        if self.stat or self.store.is_folder(self.path):
            start, self.pattern = typed, None
        elif wildcard := _WILDCARD_OR_BRACES.search(typed):
            start = typed[: typed.rfind("/", 0, wildcard.start()) + 1]
            self.pattern = typed.removeprefix(start)
        else:
            raise NotFoundError(f"there is no file or folder {self.name}")
        self.root = locate(start or ".")
        self.patterns = expand_braces(self.pattern) if self.pattern else ["**"]
        for pattern in {self.patterns[0], self.patterns[-1]}:  # a range that is too long fails before the job
            self.check(pattern)

    def check(self, pattern: str) -> None:
        if not WILDCARD.search(pattern):
            path = f"{self.root}/{pattern}"
            if not (self.store.stat(path) or self.store.is_folder(path)):
                raise NotFoundError(f"{self.name} names {as_text(path)}, which does not exist")
        try:
            compile_glob(pattern)
        except ValueError:
            raise UsageError(f"in {self.name}, ** must stand alone between slashes") from None

    @property
    def real(self) -> str:
        """The source's path, which is the same for every way to spell it."""
        root = self.root if self.root.startswith(S3) else os.path.realpath(self.root)
        return as_text(f"{root}/{self.pattern}" if self.pattern else root)

    def prefix_under(self, name: str) -> str | None:
        """Return what its files' names start with if it is called `name`. None for another pattern."""
        if not self.pattern:
            return "" if name in ("", ".") else f"{name}/"
        pattern = as_text(self.pattern)
        return name.removesuffix(pattern) if name == pattern or name.endswith(f"/{pattern}") else None


class Source:
    """Streams the files that `typed` names. A folder's or a glob's are left out if `ignore` says so.

    `column` holds a list's paths, and the files carry its columns to `keep`. They are named as if the source
    were called `name`, so that a job which was begun by another path keeps its rows.
    """

    def __init__(
        self,
        typed: str,
        column: str | None = None,
        keep: Sequence[str] = (),
        *,
        name: str | None = None,
        ignore: Callable[[str], bool] = lambda _: False,
        remark: Remark = lambda _: None,
    ) -> None:
        self.location = location = Location(typed)
        self.passed_over, self._name = 0, location.name if name is None else name
        self._column, self._keep, self._ignore, self._remark = column, keep, ignore, remark
        self._store = location.store
        self._prefix = "/" if location.name == "/" else location.prefix_under(self._name) or ""

    def __iter__(self) -> Iterator[File]:
        location = self.location
        if not location.stat:
            files: Iterable[File] = chain.from_iterable(map(self._matching, location.patterns))
        elif is_image_name(location.path) or is_shard(location.path):
            files = [File(self._name, location.path, location.stat)]
        else:
            return self._list()
        return map(self._with_columns, files) if self._keep else iter(files)

    def _with_columns(self, file: File) -> File:
        if not file.path.lower().endswith(".parquet"):
            raise UsageError(f"--keep needs a list or Parquet files, but {file.name} has no columns")
        return file

    def _matching(self, pattern: str) -> Iterator[File]:
        folder = self.location.root
        if not WILDCARD.search(pattern):  # one name of a brace range
            if stat := self._store.stat(f"{folder}/{pattern}"):
                yield File(self._prefix + as_text(pattern), f"{folder}/{pattern}", stat)
                return
            self.location.check(pattern)
            pattern += "/**"
        matches = compile_glob(pattern).match
        for name, stat in self._store.walk(folder, pattern):
            path, unlisted = f"{folder}/{name}", name[-1] == "/"
            if self._ignore(path) or (is_junk(name) if unlisted else not (pattern == "**" or matches(name))):
                continue
            if unlisted or ((has_image_extension(name) or is_shard(name)) and not is_junk(name)):
                yield File(self._prefix + as_text(name), path, stat, unlisted)
            else:
                self.passed_over += 1

    def _list(self) -> Iterator[File]:
        with open_large(self.location.path) as file:
            table = open_table(file, self.location.name)
            if self._column is not None:
                table.path_column = _column(table, self._column)
            kept = [_column(table, name) for name in self._keep]
            for row, path in self._with_paths(table):
                cells = tuple(row.cells[at] if at < len(row.cells) else "" for at in kept)
                if not row.path:
                    yield File(f"{self._name}, line {row.line}", "", None, cells=cells)
                elif is_junk(row.path):
                    self.passed_over += 1
                else:
                    if path.startswith(S3) and "/../" in path:
                        path = locate(path)
                    readable_shard = is_shard(path) and path.startswith(("/", S3))
                    yield File(
                        row.path, path, store_for(path).stat(path) if readable_shard else None, cells=cells
                    )

    def _with_paths(self, table: Table) -> Iterator[tuple[Row, str]]:
        """Rows stream, unless they hold ids or bare names, whose images are searched for below the list."""
        file, rows = Path(self.location.path), iter(table)
        opening = list(islice(rows, _ROWS_INSPECTED))
        folder, names = posixpath.dirname(self.location.path), [row.path for row in opening if row.path]
        every = chain(opening, rows)
        if _need_finding(folder, names):
            finder = ImageFinder(root_of_table(file))
            split = "test" if "submission" in file.stem.lower() else split_in(file.stem)
            if first := next(filter(None, find_listed(table, opening, finder, split)), None):
                self._remark(f"Finding the listed images by their names, such as {as_text(first)}")
                listed = list(every)
                found = find_listed(table, listed, finder, split)
                return (
                    (row, path or beside(folder, row.path)) for row, path in zip(listed, found, strict=True)
                )
        return ((row, beside(folder, row.path)) for row in every)


def _column(table: Table, name: str) -> int:
    if name not in table.header:
        raise UsageError(f"{table.name} has no column {name!r}; it has {listing(table.header)}")
    return table.header.index(name)


def _need_finding(folder: str, names: Sequence[str]) -> bool:
    """Not where the names' own folder exists: it may be a volume that isn't mounted."""
    if folder.startswith(S3) or not names or lead_to_files(folder, names):
        return False
    tops = {name.partition("/")[0] for name in names if "/" in name}
    return not any(top == "" or ":" in top or Path(folder, top).is_dir() for top in tops)
