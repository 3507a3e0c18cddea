"""--update and --retry-errors: choose what to score again, then merge it with the rows that stay.

The old rows wait in a temporary SQLite database, so memory doesn't grow with their number.
"""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, chain
from typing import Any

import msgspec
import pyarrow as pa

from cnnreg.datasets.parquet import Cells
from cnnreg.errors import ConflictError, InputError
from cnnreg.images import MAX_BYTES
from cnnreg.service.batch.progress import Progress
from cnnreg.service.batch.sources import File
from cnnreg.service.batch.streams import ahead
from cnnreg.service.batch.units import Wanted
from cnnreg.storage import S3, store_for

# Without --allow-loss, a revision may lose this share of the good rows, within these bounds.
LOSS_SHARE = 0.1
LOSS_AT_LEAST, LOSS_AT_MOST = 5, 1000  # rows

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE rows (file, member, stamp, failed, unreadable, content, PRIMARY KEY (file, member));
    CREATE TABLE sequence (file, cells);  -- the files of the new output, in order, with a list's kept cells
    CREATE TABLE replaced AS SELECT * FROM rows;  -- the old rows of the files that are scored again whole
    CREATE INDEX replaced_by_file ON replaced (file);
    CREATE TABLE paths (file PRIMARY KEY, path);  -- of those files
"""


class Revision:
    """The old rows of an output, and what becomes of them. `kept` names the source's own columns."""

    def __init__(
        self, old: Iterable[pa.Table], kept: Sequence[str], *, update: bool, retry_errors: bool
    ) -> None:
        self._kept, self._update, self._retry_errors = kept, update, retry_errors
        self._in_unlisted_folders = 0  # files with good rows
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(_TABLES)
        for table in old:
            rows = table.to_pylist()
            self._store(rows)
            if not update:  # then the output keeps its files, whatever the source now holds
                self._append(
                    (row["shard"], ()) if row["shard"] else (row["source"], tuple(row[name] for name in kept))
                    for row in rows
                    if not row["member"]
                )
        (self._good_rows,) = self._database.execute("SELECT count(*) FROM rows WHERE NOT failed").fetchone()

    def close(self) -> None:
        self._database.close()

    def select(self, files: Iterable[File], progress: Progress) -> Iterator[Wanted]:
        """Yield the files that must be scored again, or are new."""
        for batch in batched(files, 1024, strict=False):
            if self._update:
                self._append([(name, file.cells) for file in batch for name in self._names(file, progress)])
            else:
                batch = tuple(self._failing(batch, progress))
            for file, stamp in zip(batch, _stamps(batch), strict=True):
                if wanted := self._to_score(file, stamp, progress):
                    yield wanted

    def add(self, new: Iterable[pa.Table]) -> int:
        """Take in the new rows. Returns how many files keep their old rows, as they can't be read."""
        for table in new:
            self._store(table.to_pylist())
        query = """
            SELECT file, path, stamp FROM paths JOIN rows USING (file)
            WHERE file IN (SELECT file FROM replaced WHERE NOT failed) GROUP BY file HAVING min(failed)
        """
        unreadable = [
            (file,)
            for file, path, stamp in self._database.execute(query)
            if stamp is None or not _can_read(os.fsdecode(path))
        ]
        self._database.executemany("DELETE FROM rows WHERE file = ?", unreadable)
        self._database.executemany("INSERT INTO rows SELECT * FROM replaced WHERE file = ?", unreadable)
        return len(unreadable) + self._in_unlisted_folders

    def check_loss(self) -> None:
        """Raise if the new output would lack many of the old one's good rows. Call `add` first."""
        query = """
            SELECT file, count(*), 'is no longer in the source' FROM rows
            WHERE NOT failed AND file NOT IN (SELECT file FROM sequence) GROUP BY file
            UNION ALL
            SELECT file, count(*) - (SELECT count(*) FROM rows WHERE file = replaced.file AND NOT failed),
                coalesce(
                    (SELECT 'now fails' FROM rows WHERE file = replaced.file AND failed), 'has fewer images'
                )
            FROM replaced WHERE NOT failed GROUP BY file
        """
        lost, example = 0, ""
        for file, rows, reason in self._database.execute(query):
            if rows > 0:
                lost, example = lost + rows, example or f"{file!r} {reason}"
        if lost > min(max(LOSS_SHARE * self._good_rows, LOSS_AT_LEAST), LOSS_AT_MOST):
            raise ConflictError(
                f"this would lose {lost:,} of the output's {self._good_rows:,} good rows (such as: "
                f"{example}), so it is unchanged; mend the source, or pass --allow-loss"
            )

    def tables(self, schema: pa.Schema) -> Iterator[pa.Table]:
        """Yield the rows of the new output. Call `add` first."""
        merged = self._database.execute(
            "SELECT content, cells FROM sequence CROSS JOIN rows USING (file) ORDER BY sequence.rowid, member"
        )
        for batch in batched(merged, 512, strict=False):
            yield pa.Table.from_pylist([self._row(*stored) for stored in batch], schema)

    def _row(self, content: bytes, cells: bytes | None) -> dict[str, Any]:
        """With the cells that the list has now, which may have changed though the image has not."""
        row: dict[str, Any] = msgspec.msgpack.decode(content)
        return row | dict(zip(self._kept, msgspec.msgpack.decode(cells), strict=True)) if cells else row

    def count_dropped(self) -> int:
        query = "SELECT count(*) FROM rows WHERE file NOT IN (SELECT file FROM sequence)"
        return int(self._database.execute(query).fetchone()[0])

    def _names(self, file: File, progress: Progress) -> list[str]:
        """Its name, and for a folder that can't be listed, those of the files that it held before."""
        if not file.unlisted:
            return [file.name]
        query = """
            SELECT file, count(*), NOT min(failed) FROM rows
            WHERE file > ?1 AND file < ?1 || char(0x10FFFF) GROUP BY file ORDER BY file
        """
        held = self._database.execute(query, [file.name]).fetchall()
        progress.kept += sum(rows for _, rows, _ in held)
        self._in_unlisted_folders += sum(good for _, _, good in held)
        return [file.name, *(name for name, _, _ in held)]

    def _to_score(self, file: File, stamp: str | None, progress: Progress) -> Wanted | None:
        query = "SELECT count(*), stamp, max(unreadable), max(failed) FROM rows WHERE file = ?"
        rows, old_stamp, unreadable, failed = self._database.execute(query, [file.name]).fetchone()
        if not rows or stamp != old_stamp or (self._retry_errors and unreadable):
            if rows:
                self._set_aside(file)
            return Wanted(file)
        again = self._failures(file) if self._retry_errors and failed else frozenset()
        progress.kept += rows - len(again)
        return Wanted(file, again) if again else None

    def _set_aside(self, file: File) -> None:
        self._database.execute("INSERT INTO replaced SELECT * FROM rows WHERE file = ?", [file.name])
        self._database.execute("INSERT INTO paths VALUES (?, ?)", [file.name, os.fsencode(file.path)])
        self._database.execute("DELETE FROM rows WHERE file = ?", [file.name])

    def _failing(self, files: Sequence[File], progress: Progress) -> Iterator[File]:
        query = "SELECT count(*), max(failed) FROM rows WHERE file = ?"
        for file in files:
            rows, failed = self._database.execute(query, [file.name]).fetchone()
            if failed:
                yield file
            else:
                progress.kept += rows

    def _failures(self, file: File) -> frozenset[int]:
        failed = self._database.execute("SELECT member FROM rows WHERE file = ? AND failed", [file.name])
        return frozenset(member for (member,) in failed)

    def _store(self, table: Iterable[dict[str, Any]]) -> None:
        rows = [
            (
                row["shard"] or row["source"],
                row["member"] or 0,
                row["stamp"],
                row["error"] is not None,
                row["source"] == row["shard"],  # the error is the shard's own, so it may hold more images
                msgspec.msgpack.encode(row),
            )
            for row in table
        ]
        # A shard that vanishes while its failures are retried reports that in its first member's place.
        query = """
            INSERT OR REPLACE INTO rows SELECT ?1, ?2, ?3, ?4, ?5, ?6
            WHERE NOT EXISTS (SELECT 1 FROM rows WHERE file = ?1 AND member = ?2 AND NOT failed)
        """
        self._database.executemany(query, rows)

    def _append(self, files: Iterable[tuple[str, Cells]]) -> None:
        rows = ((name, msgspec.msgpack.encode(cells) if cells else None) for name, cells in files)
        self._database.executemany("INSERT INTO sequence VALUES (?, ?)", rows)


def _can_read(path: str) -> bool:
    """Whether the file can be read, which its row can't tell, as that has the stamp of the listing."""
    try:
        store_for(path).read_within(path, MAX_BYTES)
    except InputError:
        return False
    return True


def _stamps(files: Sequence[File]) -> Iterator[str | None]:
    unknown = next((file.path for file in files if not file.stat), None)
    if unknown is None:
        return map(_stamp, files)
    store = store_for(S3 if unknown.startswith(S3) else "/")
    groups = batched(files, store.files_per_read, strict=False)
    return chain.from_iterable(ahead(lambda group: list(map(_stamp, group)), groups, store.readers))


def _stamp(file: File) -> str | None:
    try:
        stat = file.stat or store_for(file.path).stat(file.path)
    except InputError:
        return None
    return stat and stat.stamp
