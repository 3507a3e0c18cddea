"""Listing what the user named: a folder, a glob, a list or one file. It streams, always in one order."""

import posixpath
import re
from collections.abc import Callable, Iterator

import msgspec
from fsspec.utils import glob_translate

from cnnreg.errors import NotFoundError, UsageError, listing
from cnnreg.images import has_image_extension, is_junk
from cnnreg.service.batch.shards import is_shard
from cnnreg.service.batch.storage import S3, WILDCARD, Stat, locate, store_for
from cnnreg.tables import Table, beside, is_image_name


class File(msgspec.Struct, frozen=True, gc=False):
    """An image or a shard."""

    name: str  # as the output shows it
    path: str
    stat: Stat | None  # a list's images have none: asking would double the requests to S3
    unlisted: bool = False  # it stands for a subfolder that may not be listed, and its name ends in a slash


class Source:
    """`column` names the paths of a list. A folder's or glob's files are left out if `ignore` says so."""

    def __init__(
        self, typed: str, column: str | None = None, ignore: Callable[[str], bool] = lambda path: False
    ) -> None:
        if not typed:
            raise UsageError("the source is empty; name a folder, a glob, a list or a shard")
        typed = typed.removeprefix("./").rstrip("/") or typed[0]
        self.name, self.path = as_text(typed), locate(typed)
        self.passed_over = 0
        self._column, self._ignore, self._store = column, ignore, store_for(self.path)
        self._stat = self._store.stat(self.path)
        if self._stat or self._store.is_folder(self.path):
            start, self._pattern = posixpath.join(typed, ""), "**"
        elif wildcard := WILDCARD.search(typed):
            start = typed[: typed.rfind("/", 0, wildcard.start()) + 1]
            self._pattern = typed.removeprefix(start)
        else:
            raise NotFoundError(f"there is no file or folder {self.name}")
        self.root, self._prefix = locate(start or "."), as_text(start.removeprefix("./"))
        try:
            self._matches = re.compile(glob_translate(self._pattern)).match
        except ValueError:
            raise UsageError(f"in {self.name}, ** must stand alone between slashes") from None
        self._search = self._store.search(self.root, self._pattern)

    def __iter__(self) -> Iterator[File]:
        if not self._stat:
            return self._walk()
        if is_image_name(self.path) or is_shard(self.path):
            return iter([File(self.name, self.path, self._stat)])
        return self._list()

    def _walk(self) -> Iterator[File]:
        folder, pattern, matches = self.root, self._pattern, self._matches
        for name, stat in self._search():
            path, unlisted = f"{folder}/{name}", name[-1] == "/"
            if self._ignore(path) or not (pattern == "**" or unlisted or matches(name)):
                continue
            if unlisted or ((has_image_extension(name) or is_shard(name)) and not is_junk(name)):
                yield File(self._prefix + as_text(name), path, stat, unlisted)
            else:
                self.passed_over += 1

    def _list(self) -> Iterator[File]:
        folder = posixpath.dirname(self.path)
        with self._store.open(self.path) as file:
            for row in self._table(Table(file, self.name)):
                if not row.path:
                    yield File(f"{self.name}, line {row.line}", "", None)
                elif is_junk(row.path):
                    self.passed_over += 1
                else:
                    path = beside(folder, row.path)
                    if path.startswith(S3) and "/../" in path:
                        path = locate(path)
                    readable_shard = is_shard(path) and path.startswith(("/", S3))
                    yield File(row.path, path, store_for(path).stat(path) if readable_shard else None)

    def _table(self, table: Table) -> Table:
        if self._column is not None:
            if self._column not in table.header:
                raise UsageError(
                    f"{self.name} has no column {self._column!r}; it has {listing(table.header)}"
                )
            table.path_column = table.header.index(self._column)
        return table


def as_text(name: str) -> str:
    r"""A file name that any output can hold: a byte that isn't UTF-8 becomes `\xe9`."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
