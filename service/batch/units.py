"""Cutting a listing into units, the pieces of work that a worker takes whole."""

import hashlib
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from cnnreg.service.batch.shards import is_shard
from cnnreg.service.batch.sources import File

TYPICAL_FILES = 4096  # in a unit. Stored keys depend on it, so a change makes stopped jobs start again


class Wanted(NamedTuple):
    file: File
    members: frozenset[int] | None = None  # of a shard; None for all


@dataclass(frozen=True)
class Unit:
    """A run of image files, or one shard."""

    key: str  # a hash of its names, stamps and kept cells
    files: list[File]
    members: frozenset[int] | None = None
    done: int = 0  # how many of its rows the ledger has


def cut(listing: Iterable[Wanted]) -> Iterator[Unit]:
    """Cut the listing into units. Names decide where they end, so a new file changes only its neighbours."""
    run: list[File] = []
    shortest = TYPICAL_FILES // 2
    for file, members in listing:
        if is_shard(file.path):
            if run:
                yield _unit(run)
            yield _unit([file], members)
            run = []
            continue
        run.append(file)
        ends_here = len(run) >= shortest and zlib.crc32(file.name.encode()) % (shortest + 1) == 0
        if ends_here or len(run) == 4 * TYPICAL_FILES:
            yield _unit(run)
            run = []
    if run:
        yield _unit(run)


def _unit(files: list[File], members: frozenset[int] | None = None) -> Unit:
    identity = msgspec.json.encode(
        [[(file.name, file.stat, *file.cells) for file in files], sorted(members or ())]
    )
    return Unit(hashlib.sha256(identity).hexdigest()[:24], files, members)
