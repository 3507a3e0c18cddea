"""From units to encoded images, read well ahead of the engine."""

import posixpath
from collections.abc import Generator, Iterable, Iterator
from itertools import batched, chain
from typing import NamedTuple

from cnnreg.errors import InputError, UnavailableError
from cnnreg.service.batch.shards import Shard, is_shard
from cnnreg.service.batch.sources import File, as_text
from cnnreg.service.batch.storage import S3, store_for
from cnnreg.service.batch.streams import ahead, in_background
from cnnreg.service.batch.units import Unit
from cnnreg.service.requests.local import Chunk, chunked

_CHUNKS_AHEAD = 4


class Origin(NamedTuple):
    """Where an image came from."""

    source: str
    stamp: str | None
    shard: str | None = None
    member: int | None = None


class Place(NamedTuple):
    """Where a chunk's images belong. A unit's last chunk is empty, and counts the files passed over."""

    unit: Unit
    origins: list[Origin]
    passed_over: int | None = None


Item = tuple[Origin, bytes | InputError]


def read(units: Iterable[Unit], column: str | None, chunk_size: int) -> Generator[Chunk[Place]]:
    """The images that each unit still lacks."""

    def chunks() -> Generator[Chunk[Place]]:
        for unit in units:
            shard = Shard(path, column) if is_shard(path := unit.files[0].path) else None
            for origins, contents in chunked(
                _read_shard(shard, unit) if shard else _read_run(unit), chunk_size
            ):
                yield Chunk(Place(unit, origins), contents)
            yield Chunk(Place(unit, [], shard.passed_over if shard else 0), [])

    return in_background(chunks(), _CHUNKS_AHEAD)


def _read_run(unit: Unit) -> Iterator[Item]:
    store = store_for(S3 if unit.files[0].path.startswith(S3) else "/")
    groups = batched(unit.files[unit.done :], store.files_per_read, strict=False)
    return chain.from_iterable(ahead(_read_files, groups, store.readers))


def _read_files(files: Iterable[File]) -> list[Item]:
    return [_read_file(file) for file in files]


def _read_file(file: File) -> Item:
    try:
        if not file.path:
            raise InputError("this row of the list has no path")
        content, stamp = store_for(file.path).read_image(file.path)
    except InputError as error:
        content, stamp = error, None
    if stamp is None:
        _check_still_mounted(file)
    return Origin(file.name, stamp or (file.stat and file.stat.stamp)), content


def _read_shard(shard: Shard, unit: Unit) -> Iterator[Item]:
    (file,) = unit.files
    stamp, number, to_skip = file.stat and file.stat.stamp, 0, unit.done
    try:
        for name, read_member in shard:
            if unit.members is None or number in unit.members:
                to_skip -= 1
                if to_skip < 0:
                    origin = Origin(f"{file.name}::{as_text(name)}", stamp, file.name, number)
                    try:
                        yield origin, read_member()
                    except InputError as error:
                        yield origin, error
            number += 1
    except InputError as error:
        _check_still_mounted(file)
        if to_skip <= 0:
            yield Origin(file.name, stamp, file.name, number), error


def _check_still_mounted(file: File) -> None:
    """A volume that goes away takes whole folders with it, which says nothing about their images."""
    folder = posixpath.dirname(file.path)
    if file.stat and not folder.startswith(S3) and not store_for(folder).is_folder(folder):
        raise UnavailableError(f"the folder {as_text(folder)} has gone since it was listed")
