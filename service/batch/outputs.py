"""The finished table: a file, or a folder of Parquet parts.

Joining builds it inside the ledger and returns renames. Publishing makes them, and can be repeated.
"""

import posixpath
import re
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice

import pyarrow as pa
import pyarrow.parquet as pq

from cnnreg.datasets.samples import as_text
from cnnreg.errors import ConflictError, InputError, IntegrityError, UsageError
from cnnreg.service.batch import formats
from cnnreg.service.batch.large_files import open_large
from cnnreg.service.batch.ledger import JobRecord, Ledger
from cnnreg.service.batch.rows import upgraded
from cnnreg.service.batch.streams import ahead
from cnnreg.storage import locate, store_for

_SUFFIXES = (".parquet", ".csv", ".jsonl")
_PART_NAME = re.compile(r"part-\d{7}-[0-9a-f]{8}\.parquet")
# A row group ends at either limit, since its writer and its readers hold it in memory.
_GROUP_ROWS = 16384
_GROUP_BYTES = 32 * 2**20
_GROUPS_PER_FILE = 16  # in a folder, whose files then stay under about 512 MiB


class Output:
    def __init__(self, typed: str) -> None:
        if typed == "-":
            raise UsageError("a job can't resume on standard output; name a file, such as scores.jsonl")
        self.name, self.path = as_text(typed), locate(typed)
        self.store = store_for(self.path)
        suffix = posixpath.splitext(self.path)[1].lower()
        self.is_folder = typed.endswith("/") or not suffix or self.store.is_folder(self.path)
        if not self.is_folder and suffix not in _SUFFIXES:
            raise UsageError(f"an output ends in {', '.join(_SUFFIXES)}, or / for a folder; not in {suffix}")
        self._suffix = ".parquet" if self.is_folder else suffix
        # Readers of Parquet folders pass over names that start with a dot or an underscore.
        self._home, self._file = (self.path, "_SUCCESS") if self.is_folder else posixpath.split(self.path)
        self.ledger = Ledger(self._at("_cnnreg" if self.is_folder else f".{self._file}.cnnreg"))
        self._rows = self.path if self._suffix == ".parquet" else f"{self.ledger.folder}/rows.parquet"

    def owns(self, path: str) -> bool:
        """Say whether a file is this output's, which may lie inside the source."""
        if not path.startswith(self._home + "/"):
            return False
        name = self._within(path)
        is_part = self.is_folder and bool(_PART_NAME.fullmatch(name))
        return is_part or name == self._file or path.startswith(self.ledger.folder + "/")

    def exists(self) -> bool:
        return self.store.stat(self._at(self._file)) is not None

    def holds_other_files(self) -> bool:
        names = self._names() if self.is_folder else ()
        return any(not name.startswith((".", "_")) and not _PART_NAME.fullmatch(name) for name in names)

    def tables(self, schema: pa.Schema | None = None) -> Generator[pa.Table]:
        """Read the rows of the finished output, in this schema or as they are stored."""
        for path in map(self._at, self._part_names()) if self.is_folder else [self._rows]:
            try:
                with open_large(path) as file:
                    for batch in pq.ParquetFile(file, pre_buffer=False).iter_batches(1024, use_threads=False):
                        table = pa.Table.from_batches([batch])
                        yield upgraded(table, schema) if schema else table
            except InputError, KeyError, ValueError, pa.ArrowException, OSError:
                raise ConflictError(
                    f"{path} is missing, or not as cnnreg wrote it; pass --overwrite instead"
                ) from None

    def adopt(self, job: JobRecord, paths: Iterable[str]) -> dict[str, str]:
        """Return the renames that make these Parquet files the parts of a folder."""
        return {self._within(path): f"part-{at:07}-{job.run}.parquet" for at, path in enumerate(paths)}

    def join(
        self, job: JobRecord, tables: Iterable[pa.Table], schema: pa.Schema, ranks: int
    ) -> dict[str, str]:
        """Write the rows into the ledger in their final form, and return the renames that publish them."""
        groups, staged = _regroup(tables), self.ledger.parts(job).folder + "/joined"
        if self.is_folder:
            paths: list[str] = []
            for first in groups:
                paths.append(f"{staged}-{len(paths)}")
                self._write(paths[-1], chain([first], islice(groups, _GROUPS_PER_FILE - 1)), schema, ranks)
            return self.adopt(job, paths)
        self._write(staged, groups, schema, ranks)
        text = {} if self._suffix == ".parquet" else {self._within(staged + self._suffix): self._file}
        return {self._within(staged): self._within(self._rows), **text}

    def publish(self, moves: dict[str, str]) -> None:
        """Make the renames. After a crash, calling this again finishes them."""
        if self.is_folder:
            self.store.remove(self._at(self._file))
        list(ahead(self._move, moves.items(), self.store.readers))
        if self.is_folder:
            stale = set(self._part_names()) - set(moves.values())
            list(ahead(self.store.remove, map(self._at, stale), self.store.readers))
            self.store.write(self._at(self._file), b"")

    def _write(self, path: str, tables: Iterable[pa.Table], schema: pa.Schema, ranks: int) -> None:
        """Write the rows as Parquet, and beside that as text if the output is."""
        with ExitStack() as stack:
            enter = stack.enter_context
            writers = [enter(formats.parquet(enter(self.store.writing(path)), schema))]
            if self._suffix != ".parquet":
                file = enter(self.store.writing(path + self._suffix))
                text = (
                    formats.csv(file, schema, ranks) if self._suffix == ".csv" else formats.json_lines(file)
                )
                writers.append(enter(text))
            for table in tables:
                for write in writers:
                    write(table)

    def _move(self, move: tuple[str, str]) -> None:
        path, target = map(self._at, move)
        if self.store.stat(path):
            self.store.move(path, target)
        elif not self.store.stat(target):
            raise IntegrityError(f"{path} has gone; delete {self.ledger.folder} to start again")

    def _names(self) -> list[str]:
        return [name for name, _ in self.store.walk(self.path, "*")]

    def _part_names(self) -> list[str]:
        return list(filter(_PART_NAME.fullmatch, self._names()))

    def _at(self, name: str) -> str:
        return posixpath.join(self._home, name)

    def _within(self, path: str) -> str:
        return path.removeprefix(self._home).removeprefix("/")


def _regroup(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Join small parts into tables that make good row groups."""
    group, rows, size = [], 0, 0
    for table in tables:
        group.append(table)
        rows, size = rows + len(table), size + table.nbytes
        if rows >= _GROUP_ROWS or size >= _GROUP_BYTES:
            yield pa.concat_tables(group)
            group, rows, size = [], 0, 0
    if rows:
        yield pa.concat_tables(group)
