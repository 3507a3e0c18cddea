"""How far a job is, and how long the rest will take."""

import copy
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched

from cnnreg.errors import CnnregError
from cnnreg.service.batch.shards import Shard, is_shard
from cnnreg.service.batch.sources import File, Source

_SECONDS_BEFORE_COUNTING = 1.0
_REST_PER_SECOND_OF_COUNTING = 9


@dataclass
class Progress:
    """Each count is written by one thread."""

    scored: int = 0  # by this run
    errors: int = 0
    resumed: int = 0  # by earlier runs of this job
    resumed_errors: int = 0
    kept: int = 0  # from the output that it revises
    total: int | None = None  # unknown at first, and estimated for shards
    started: float = field(default_factory=time.monotonic)

    def add(self, rows: int, errors: int) -> None:
        self.scored, self.errors = self.scored + rows, self.errors + errors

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
        if self.total is None or not self.scored:
            return None
        return max(0, self.total - self.done) / self.rate


@contextmanager
def counting(source: Source, column: str | None, progress: Progress) -> Iterator[None]:
    """Find the total by a second listing, at a pace that leaves the interpreter to the scoring."""
    unwanted = threading.Event()

    def rest(since: float) -> float:
        if unwanted.wait((time.thread_time() - since) * _REST_PER_SECOND_OF_COUNTING):
            raise CnnregError("the count is no longer wanted")
        return time.thread_time()

    def count_members(file: File) -> int:
        members, rested = 0, time.thread_time()
        with suppress(CnnregError):
            for batch in batched((name for name, _ in Shard(file.path, column)), 256, strict=False):
                members, rested = members + len(batch), rest(rested)
        return members

    def count() -> None:
        total, images_per_byte, rested = 0.0, dict[str, float](), time.thread_time()
        with suppress(CnnregError):  # the job's own listing reports any fault
            for files in batched(copy.copy(source), 256, strict=False):
                for file in files:
                    if not (is_shard(file.path) and file.stat and file.stat.size):
                        total += 1
                        continue
                    kind = file.path.rpartition(".")[2]  # the first shard stands for all of its kind
                    if kind not in images_per_byte:
                        images_per_byte[kind] = count_members(file) / file.stat.size
                        rested = time.thread_time()
                    total += images_per_byte[kind] * file.stat.size
                rested = rest(rested)
            progress.total = round(total)

    counter = threading.Timer(_SECONDS_BEFORE_COUNTING, count)
    counter.daemon = True
    counter.start()
    try:
        yield
    finally:
        counter.cancel()
        unwanted.set()
        counter.join(timeout=2)
