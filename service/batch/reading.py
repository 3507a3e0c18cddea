"""From units to encoded images, read well ahead of the engine."""

import posixpath
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import NamedTuple

from cnnreg.errors import InputError, UnavailableError
from cnnreg.service.batch.shards import Shard, is_shard
from cnnreg.service.batch.sources import File, as_text
from cnnreg.service.batch.storage import S3, store_for
from cnnreg.service.batch.streams import ahead, batched, in_background
from cnnreg.service.batch.units import Unit

_BATCH_IMAGES, _BATCH_BYTES, _BATCHES_AHEAD = 32, 2 * 2**20, 32


class Origin(NamedTuple):
    """Where an image came from."""

    source: str
    stamp: str | None
    shard: str | None = None
    member: int | None = None


class Start(NamedTuple):
    unit: Unit


class End(NamedTuple):
    passed_over: int


Content = bytes | InputError
Item = tuple[Origin | Start | End, Content]
# What a boundary has for content, so that it keeps its place on the way through a classifier.
_NO_IMAGE = InputError()


def read(units: Iterable[Unit], column: str | None) -> Generator[Item]:
    """The images that each unit still lacks, between a `Start` and an `End`."""
    items = chain.from_iterable(_read_unit(unit, column) for unit in units)
    with closing(in_background(_batches(items), _BATCHES_AHEAD)) as batches:
        for batch in batches:
            yield from batch


def _batches(items: Iterable[Item]) -> Generator[list[Item]]:
    """Handing images between threads one by one would cost more than reading them."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += len(item[1]) if isinstance(item[1], bytes) else 0
        if len(batch) == _BATCH_IMAGES or size >= _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _read_unit(unit: Unit, column: str | None) -> Iterator[Item]:
    yield Start(unit), _NO_IMAGE
    first = unit.files[0]
    if is_shard(first.path):
        shard = Shard(first.path, column)
        yield from _read_shard(shard, unit)
        yield End(shard.passed_over), _NO_IMAGE
    else:
        store = store_for(S3 if first.path.startswith(S3) else "/")
        for images in ahead(
            _read_files, batched(unit.files[unit.done :], store.files_per_read), store.readers
        ):
            yield from images
        yield End(0), _NO_IMAGE


def _read_files(files: list[File]) -> list[Item]:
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
