"""A job's memory, in a folder beside its output.

lock             held while a job runs
job.json         the job under way
work/RUN/        its parts, each written whole and never changed
finished.json    the job that made the output as it stands
rows.parquet     the rows of a CSV or JSON Lines output, for --update and --retry-errors
"""

import io
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, Self

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from cnnreg.errors import ConflictError, IntegrityError
from cnnreg.service.batch.rows import kept_names, parquet_writer
from cnnreg.storage import store_for

FORMAT = 2  # rows of format 1 lack `label`, `probability` and `unfamiliar`
RUNNING, FINISHED = "job.json", "finished.json"


class ScoreSettings(msgspec.Struct, frozen=True, kw_only=True):
    """Whatever shapes the rows. All rows of an output share them."""

    model: str  # exact, such as "resnet50:1+vgg16:2"
    graphs: tuple[str, ...]  # their hashes: another registry may give the same numbers to other models
    source: str
    column: str | None
    tta: str
    scales: tuple[int, ...]
    top: int
    probabilities: bool
    features: bool
    keep: tuple[str, ...] = ()

    @property
    def kept_names(self) -> list[str]:
        return kept_names(self.keep)


class Totals(msgspec.Struct):
    images: int = 0
    errors: int = 0
    passed_over: int = 0
    dropped: int = 0
    unreadable: int = 0


class JobRecord(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    run: str  # keeps its parts from those of a job that it replaced, whose workers may linger
    reference: str  # as typed
    settings: ScoreSettings
    real_source: str | None = None  # without links or relative steps, to know it by another path
    # These two as they were when the first run began, since `tune` and `alias` change them.
    thresholds: dict[str, dict[str, float]] = {}  # by version
    default_tta: str | None = None
    overwrite: bool = False
    update: bool = False
    retry_errors: bool = False
    # Once the rows are joined: the renames that finish the job, from the output's parent folder.
    moves: dict[str, str] | None = None
    totals: Totals | None = None


class Part(NamedTuple):
    """Consecutive rows of a unit. Its file name says all of this, so resuming opens none of them."""

    unit: str
    start: int
    rows: int
    errors: int
    passed_over: int = 0
    last: bool = False

    @property
    def name(self) -> str:
        return "-".join([self.unit, *(f"{number:d}" for number in self[1:])]) + ".part"

    @classmethod
    def parse(cls, name: str) -> Self:
        unit, *numbers = name.removesuffix(".part").split("-")
        start, rows, errors, passed_over, last = map(int, numbers)
        return cls(unit, start, rows, errors, passed_over, bool(last))


class Ledger:
    def __init__(self, folder: str) -> None:
        self.folder = folder

    def load(self, name: str) -> JobRecord | None:
        path = f"{self.folder}/{name}"
        content = store_for(path).read(path)
        if content is None:
            return None
        try:
            if msgspec.json.decode(content, type=_Numbered).format > FORMAT:
                raise ConflictError(f"{path} was written by a newer cnnreg; upgrade to carry on")
            return msgspec.json.decode(content, type=JobRecord)
        except msgspec.DecodeError:
            raise IntegrityError(f"{path} is damaged; delete it to start again") from None

    def save(self, name: str, job: JobRecord) -> None:
        """Write a job's record under another name first, so that an upload cut short spares the last one."""
        store, path = store_for(self.folder), f"{self.folder}/{name}"
        store.write(f"{path}.new", msgspec.json.encode(job))
        store.move(f"{path}.new", path)

    def forget(self, name: str) -> None:
        store_for(self.folder).remove(f"{self.folder}/{name}")

    def clear_work(self) -> None:
        store_for(self.folder).remove_folder(f"{self.folder}/work")

    def parts(self, job: JobRecord) -> Parts:
        return Parts(f"{self.folder}/work/{job.run}")


class Parts:
    """The parts of one job."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, part: Part) -> str:
        return f"{self.folder}/{part.name}"

    def write(self, part: Part, table: pa.Table) -> None:
        with parquet_writer(file := io.BytesIO(), table.schema) as writer:
            writer.write_table(table)
        store_for(self.folder).write(self.path(part), file.getvalue())

    def read(self, part: Part) -> pa.Table:
        content = store_for(self.folder).read(self.path(part))
        try:
            return pq.ParquetFile(pa.py_buffer(content or b"")).read(use_threads=False)
        except pa.ArrowInvalid, OSError:
            self.remove(part)
            raise IntegrityError(
                f"the part {self.path(part)} was damaged, and must be scored again"
            ) from None

    def remove(self, part: Part) -> None:
        store_for(self.folder).remove(self.path(part))

    def hold_rows(self) -> bool:
        return any(part.rows for chain in self.by_unit().values() for part in chain)

    def by_unit(self) -> dict[str, list[Part]]:
        """List, for each unit, the parts that follow one another from its first row."""
        found = defaultdict(list)
        for name, stat in store_for(self.folder).walk(self.folder):
            # SeaweedFS stores an empty object for an upload that is cut short.
            if name.endswith(".part") and not name.startswith(".") and stat and stat.size:
                part = Part.parse(name)
                found[part.unit].append(part)
        return {unit: longest_chain(parts) for unit, parts in found.items()}


def longest_chain(parts: Iterable[Part]) -> list[Part]:
    """Choose the parts that reach furthest without a gap. They overlap where Ray started a unit again."""
    ending_at: dict[float, Part] = {}
    for part in sorted(parts):
        if part.start == 0 or part.start in ending_at:
            ending_at.setdefault(float("inf") if part.last else part.start + part.rows, part)
    chain, position = [], max(ending_at, default=0)
    while position:
        chain.append(ending_at[position])
        position = chain[-1].start
    return chain[::-1]


class _Numbered(msgspec.Struct):
    format: int
