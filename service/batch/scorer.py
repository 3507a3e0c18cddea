"""One reader's share of a job: units in, committed parts out."""

import posixpath
import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
from platformdirs import user_cache_path

from cnnreg.errors import InputError, UnavailableError
from cnnreg.registry import Version
from cnnreg.service.batch import rows
from cnnreg.service.batch.ledger import Part, Parts, ScoreSettings
from cnnreg.service.batch.reading import Place, Provenance, read
from cnnreg.service.batch.units import Unit
from cnnreg.service.inference.batches import Results
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.scores import NotFiniteError
from cnnreg.service.inference.voting import VotingModel
from cnnreg.service.requests.local import Loaded, Submit, chunk_size, stream, submitter
from cnnreg.service.requests.operations import Classify
from cnnreg.storage import S3

# A part ends after this long, which is what a crash costs. The first ones are shorter.
FIRST_PART_SECONDS, PART_SECONDS = 0.5, 4.0
# It ends sooner at either of these limits, since it waits in memory.
PART_ROWS = 8192
PART_BYTES = 8 * 2**20


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker is told. It needs no registry."""

    settings: ScoreSettings
    versions: Sequence[Version]
    graphs: Mapping[str, Path]  # by hash
    parts: Parts

    @property
    def crash_folder(self) -> Path:
        """The folder for the job's crash logs, which need a file system."""
        folder = self.parts.folder
        if folder.startswith(S3):
            return user_cache_path("cnnreg") / "crashes" / posixpath.basename(folder)
        return Path(folder, "crashes")

    @property
    def schema(self) -> pa.Schema:
        vectors = [name for name in rows.VECTORS if getattr(self.settings, name)]
        untrained = not all(version.manifest.trained for version in self.versions)
        return rows.schema(vectors, untrained, self.settings.kept_names)

    @property
    def operation(self) -> Classify:
        settings = self.settings
        return Classify(
            settings.tta, settings.scales, settings.top, settings.probabilities, settings.features
        )

    def load(self, engine: Engine) -> Loaded[VotingModel]:
        def files(version: Version, name: str) -> Path:
            return self.graphs[version.manifest.files[name].sha256]

        return Loaded(engine, self.operation, self.versions, files)


class Scorer:
    """`submit` leads to an engine, in this process or another, that `window` images keep busy."""

    def __init__(self, config: WorkerConfig, submit: Submit, window: int) -> None:
        settings, labels = config.settings, config.versions[0].manifest.labels
        self._column, self._parts, self._schema = settings.column, config.parts, config.schema
        self._keep, self._submit, self._window = settings.keep, submit, window
        self._maker = rows.TableMaker(self._schema, settings.model, settings.tta, labels, settings.kept_names)
        self._part_seconds = FIRST_PART_SECONDS

    @classmethod
    def beside(cls, engine: Engine, config: WorkerConfig) -> Scorer:
        """Make a scorer for an engine in this process."""
        loaded = config.load(engine)
        submit = submitter(engine, partial(config.operation.reducer, loaded.models))
        return cls(config, submit, engine.backend.capacity.window)

    def score(self, units: Iterable[Unit]) -> Generator[Part]:
        """Score the units, and yield each part once it is stored.

        All units share one stream, so the engine never runs dry between them.
        """
        writes: deque[Future[Part]] = deque()
        with (
            closing(read(units, self._column, self._keep, chunk_size(self._window))) as chunks,
            closing(stream(self._submit, self._window, chunks)) as results,
            ThreadPoolExecutor(1) as writer,
        ):
            for ended in self._cut(results):
                if ended:
                    writes.append(writer.submit(self._commit, *ended))
                while writes and (len(writes) > 2 or writes[0].done()):
                    yield writes.popleft().result()
            yield from (write.result() for write in writes)

    def _cut(
        self, pieces: Iterable[tuple[Place, range, Results]]
    ) -> Iterator[tuple[Part, list[pa.Table]] | None]:
        """Each part as it ends, which is before more rows or with its unit, and None after every piece."""
        held, count, size, stored, began = list[pa.Table](), 0, 0, 0, time.monotonic()

        def end(place: Place) -> tuple[Part, list[pa.Table]]:
            nonlocal held, count, size, stored, began
            last, errors = place.passed_over is not None, sum(map(rows.count_errors, held))
            part = Part(place.unit.key, place.unit.done + stored, count, errors, place.passed_over or 0, last)
            tables, held, count, stored, began = held, [], 0, 0 if last else stored + count, time.monotonic()
            size, self._part_seconds = 0, min(2 * self._part_seconds, PART_SECONDS)
            return part, tables

        for place, span, results in pieces:
            if place.passed_over is not None:
                yield end(place)
                continue
            table = self._table(place.origins[span.start : span.stop], results)
            while len(table):
                full = count == PART_ROWS or size >= PART_BYTES
                if full or (count and time.monotonic() - began > self._part_seconds):
                    yield end(place)
                held.append(table[: PART_ROWS - count])
                size += held[-1].get_total_buffer_size()
                table, count = table[len(held[-1]) :], count + len(held[-1])
            yield None

    def _table(self, origins: Sequence[Provenance], results: Results) -> pa.Table:
        for row, error in results.errors.items():
            if not isinstance(error, InputError | NotFiniteError):  # the device's fault, not the image's
                raise UnavailableError(f"{error} (at {origins[row].source!r})")
        return self._maker.table(origins, results)

    def _commit(self, part: Part, tables: list[pa.Table]) -> Part:
        self._parts.write(
            part, pa.concat_tables(tables).combine_chunks() if tables else self._schema.empty_table()
        )
        return part
