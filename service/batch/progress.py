"""How far a job is, and how long the rest will take."""

import pickle
import time
from collections.abc import Generator, Iterable, Iterator
from compression import zstd
from contextlib import closing
from dataclasses import dataclass, field

from cnnreg.service.batch.shards import is_shard
from cnnreg.service.batch.sources import File
from cnnreg.service.batch.streams import in_background

_BATCH_FILES = 512  # compressed together, as their paths share most of their text
_PLACE_BYTES = 2**11  # of compressed listing, for each place in the queue
_PLACES = 2**14  # so 32 MiB in all, which is about two million files
_FILES_AT_FULL_SPEED = 20_000  # ahead of the job; beyond them the listing serves only the estimate
_REST_PER_SECOND_OF_LISTING = 9  # seconds, so that it takes a tenth of the interpreter


@dataclass
class Progress:
    """Each count is written by one thread."""

    scored: int = 0  # by this run
    errors: int = 0
    resumed: int = 0  # by earlier runs of this job
    resumed_errors: int = 0
    kept: int = 0  # from the output that it revises
    listed: tuple[int, int] | None = None  # images and bytes of shards, once the listing has ended
    shard_images: int = 0  # in the finished shards,
    shard_bytes: int = 0  # and their size
    started: float = field(default_factory=time.monotonic)

    def add(self, rows: int, errors: int) -> None:
        self.scored, self.errors = self.scored + rows, self.errors + errors

    def add_shard(self, images: int, size: int) -> None:
        self.shard_images, self.shard_bytes = self.shard_images + images, self.shard_bytes + size

    @property
    def total(self) -> int | None:
        """The number of images, which is unknown at first. The finished shards stand for all."""
        if self.listed is None:
            return None
        images, size = self.listed
        if size and not self.shard_bytes:
            return None
        return images + (size and round(size * self.shard_images / self.shard_bytes))

    @property
    def done(self) -> int:
        return self.scored + self.resumed + self.kept

    @property
    def all_errors(self) -> int:
        return self.errors + self.resumed_errors

    @property
    def rate(self) -> float:
        return self.scored / (time.monotonic() - self.started)

    @property
    def seconds_left(self) -> float | None:
        if (total := self.total) is None or not self.scored:
            return None
        return max(0, total - self.done) / self.rate


def listed_ahead(files: Iterable[File], progress: Progress) -> Generator[File]:
    """Yield the files from a thread that lists ahead of the job, and so finds the total early."""
    taken = 0

    def packed() -> Generator[bytes]:
        count = images = shard_bytes = 0
        since = time.thread_time()
        for batch in _batches(files):
            sizes = [file.stat.size for file in batch[-1:] if file.stat and is_shard(file.path)]
            count, images, shard_bytes = (
                count + len(batch),
                images + len(batch) - len(sizes),
                shard_bytes + sum(sizes),
            )
            yield zstd.compress(pickle.dumps(batch), level=1)
            if count - taken > _FILES_AT_FULL_SPEED:  # leave the interpreter to the scoring
                time.sleep((time.thread_time() - since) * _REST_PER_SECOND_OF_LISTING)
            since = time.thread_time()
        progress.listed = images, shard_bytes

    with closing(in_background(packed(), _PLACES, lambda batch: len(batch) // _PLACE_BYTES)) as batches:
        for batch in batches:
            unpacked: list[File] = pickle.loads(zstd.decompress(batch))
            taken += len(unpacked)
            yield from unpacked


def _batches(files: Iterable[File]) -> Iterator[list[File]]:
    """A shard ends its batch, as it is work enough to start on."""
    batch: list[File] = []
    for file in files:
        batch.append(file)
        if len(batch) == _BATCH_FILES or is_shard(file.path):
            yield batch
            batch = []
    yield batch
