"""From units to encoded images, read well ahead of the engine."""

import math
import posixpath
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import starmap
from typing import NamedTuple

from cnnreg.datasets.parquet import Cells
from cnnreg.datasets.samples import as_text
from cnnreg.errors import InputError, UnavailableError
from cnnreg.images.limits import MAX_BYTES, check_length
from cnnreg.service.batch.shards import Shard, is_shard
from cnnreg.service.batch.sources import File
from cnnreg.service.batch.streams import ahead, in_background
from cnnreg.service.batch.units import Unit
from cnnreg.service.requests.local import CHUNK_BYTES, Chunk, chunked
from cnnreg.storage import S3, store_for

_CHUNKS_AHEAD = 2  # ready for the engine, to bridge a slow read
_CHUNK_SECONDS = 0.1
_BYTES_AHEAD = 128 * 2**20  # being read at once, which bounds a reader's memory
_GUESS_DECAY = 0.98  # per file, so that one large file doesn't slow the rest for long


class Provenance(NamedTuple):
    """Where an image came from."""

    source: str
    stamp: str | None
    shard: str | None = None
    member: int | None = None
    cells: Cells = ()  # in the columns to keep


class Place(NamedTuple):
    """Where a chunk's images belong. A unit's last chunk is empty, and counts the files passed over."""

    unit: Unit
    origins: list[Provenance]
    passed_over: int | None = None


Item = tuple[Provenance, bytes | InputError]
_Group = list[tuple[File, int]]  # files for one thread, each with its room in bytes


def read(
    units: Iterable[Unit], column: str | None, keep: Sequence[str], chunk_size: int
) -> Generator[Chunk[Place]]:
    """Read, in chunks, the images that each unit still lacks."""

    def chunks() -> Generator[Chunk[Place]]:
        for unit in units:
            path, listed_cells = unit.files[0].path, unit.files[0].cells
            shard = Shard(path, column, () if listed_cells else keep) if is_shard(path) else None
            items = _read_shard(shard, unit) if shard else _read_run(unit)
            for origins, contents in chunked(items, chunk_size, _CHUNK_SECONDS):
                yield Chunk(Place(unit, origins), contents)
            yield Chunk(Place(unit, [], shard.passed_over if shard else 0), [])

    return in_background(chunks(), _CHUNKS_AHEAD, _places)


def _places(chunk: Chunk[Place]) -> int:
    """How many places in the queue a chunk takes: several, if it ends with a large file."""
    return math.ceil(sum(len(each) for each in chunk.contents if isinstance(each, bytes)) / CHUNK_BYTES)


def _read_run(unit: Unit) -> Iterator[Item]:
    """Read loose files on threads, into room set aside for each. One that outgrows it waits its turn."""
    store = store_for(S3 if unit.files[0].path.startswith(S3) else "/")
    guess = least = _BYTES_AHEAD // (store.readers * store.files_per_read)  # for files of unknown size

    def groups() -> Iterator[_Group]:
        group, total = _Group(), 0
        for file in unit.files[unit.done :]:
            room = min(file.stat.size if file.stat else guess, MAX_BYTES)
            group.append((file, room))
            total += room
            if len(group) == store.files_per_read or total >= _BYTES_AHEAD // store.readers:
                yield group
                group, total = [], 0
        yield group

    def share(group: _Group) -> float:
        return sum(room for _, room in group) / _BYTES_AHEAD

    for items in ahead(lambda group: list(starmap(_read_file, group)), groups(), store.readers, share):
        guess = max(least, int(guess * _GUESS_DECAY ** len(items)))
        for item in items:
            while isinstance(item, File):
                item = _read_file(item, MAX_BYTES)
            origin, content = item
            if isinstance(content, bytes) and 2 * len(content) > guess:
                guess = 2 * len(content)
            yield origin, content


def _read_file(file: File, room: int) -> Item | File:
    """Read an image. One that is within the limit but needs more than its room comes back unread."""
    content: bytes | InputError | None
    stamp = None
    try:
        if not file.path:
            raise InputError("this row of the list has no path")
        content, stat = store_for(file.path).read_within(file.path, room)
        stamp = stat.stamp
        check_length(stat.size)
    except InputError as error:
        content = error
    if content is None:
        return file
    if stamp is None:
        _check_still_mounted(file)
    return Provenance(file.name, stamp or (file.stat and file.stat.stamp), cells=file.cells), content


def _read_shard(shard: Shard, unit: Unit) -> Iterator[Item]:
    (file,) = unit.files
    stamp, number, to_skip = file.stat and file.stat.stamp, 0, unit.done
    try:
        for name, read_member in shard:
            if unit.members is None or number in unit.members:
                to_skip -= 1
                if to_skip < 0:
                    origin = Provenance(
                        f"{file.name}::{as_text(name)}", stamp, file.name, number, file.cells or shard.cells
                    )
                    try:
                        yield origin, read_member()
                    except InputError as error:
                        yield origin, error
            number += 1
    except InputError as error:
        _check_still_mounted(file)
        if to_skip <= 0:
            yield Provenance(file.name, stamp, file.name, number, file.cells), error


def _check_still_mounted(file: File) -> None:
    """Raise if the file's folder has gone, as with its volume, which says nothing about the image."""
    folder = posixpath.dirname(file.path)
    if file.stat and not folder.startswith(S3) and not store_for(folder).is_folder(folder):
        raise UnavailableError(f"the folder {as_text(folder)} has gone since it was listed")
