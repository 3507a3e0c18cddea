"""Running a job from its listing to its published output."""

import dataclasses
import shutil
import sqlite3
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import msgspec
import pyarrow as pa

from cnnreg.errors import CnnregError, ConflictError, InputError, UnavailableError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.service.batch import units
from cnnreg.service.batch.ledger import FINISHED, FORMAT, RUNNING, JobRecord, Part, ScoreSettings, Totals
from cnnreg.service.batch.outputs import Output
from cnnreg.service.batch.planning import JobPlan, ScoreRequest, plan
from cnnreg.service.batch.processes import score_here
from cnnreg.service.batch.progress import Progress, listed_ahead
from cnnreg.service.batch.revision import Revision
from cnnreg.service.batch.rows import count_errors, upgraded
from cnnreg.service.batch.scorer import WorkerConfig
from cnnreg.service.batch.shards import is_shard
from cnnreg.service.batch.sources import Location, Source
from cnnreg.service.batch.streams import ahead
from cnnreg.service.batch.units import Unit, Wanted
from cnnreg.service.inference import protocols
from cnnreg.service.inference.devices import choose_devices
from cnnreg.storage import describe

ROWS_BEFORE_JUDGING = 100  # the error rate, so that a few bad files at the start stop no job
_SECONDS_BETWEEN_LOCK_CHECKS = 5.0  # each takes two requests on S3


class JobSummary(msgspec.Struct):
    output: str
    model: str
    tta: str
    images: int
    errors: int
    passed_over: int  # files that are not images
    dropped: int  # rows whose files an update no longer found
    unreadable: int  # files that an update could not read, and whose old rows it kept
    scored: int  # by this run
    seconds: float


class Watcher:
    """Hears how a job goes. This one ignores it."""

    def started(self, plan: JobPlan, devices: list[str]) -> None: ...

    def advanced(self, progress: Progress) -> None: ...

    def remarked(self, message: str) -> None: ...


def score(request: ScoreRequest, registry: Registry, watcher: Watcher | None = None) -> JobSummary:
    """Score the source into the output, or carry on doing so."""
    output, progress = Output(request.output), Progress()
    place = Location(request.source)
    if place.path == output.path:
        raise UsageError("the output can't be the source itself")
    devices = [f"Ray at {request.ray}"] if request.ray else choose_devices(request.device)
    plan(request, registry, place, output)  # a mistake is refused before the lock is made or waited for

    with output.store.lock(f"{output.ledger.folder}/lock") as check_lock:
        planned, watcher = plan(request, registry, place, output), watcher or Watcher()
        job, ledger = planned.job, output.ledger
        watcher.started(planned, devices)
        if job.moves is None:
            graphs = _graphs(job.settings, planned.versions, registry)
            config = WorkerConfig(job.settings, planned.versions, graphs, ledger.parts(job))
            source = Source(
                request.source,
                job.settings.column,
                job.settings.keep,
                name=job.settings.source,
                ignore=output.owns,
                remark=watcher.remarked,
            )
            ledger.save(RUNNING, job)
            if not planned.resumed:
                ledger.clear_work()
            job = _Run(request, job, config, source, output, progress, watcher, check_lock).run(devices)
            check_lock()
            ledger.save(RUNNING, job)
        assert job.moves is not None
        assert job.totals is not None
        ledger.forget(FINISHED)
        output.publish(job.moves)
        ledger.save(FINISHED, msgspec.structs.replace(job, moves=None))
        ledger.clear_work()
        ledger.forget(RUNNING)

    settings, seconds = job.settings, time.monotonic() - progress.started
    totals = msgspec.structs.asdict(job.totals)
    return JobSummary(
        output.name, settings.model, settings.tta, **totals, scored=progress.scored, seconds=seconds
    )


def _stop(files: Generator[object]) -> None:
    with suppress(ValueError):  # a reader's thread is still waiting in it, for storage that doesn't answer
        files.close()


def _graphs(settings: ScoreSettings, versions: Sequence[Version], registry: Registry) -> dict[str, Path]:
    return {
        version.manifest.files[each.graph].sha256: registry.file(version, each.graph)
        for version in versions
        for each in protocols.choose(settings.tta, version.manifest, settings.scales).passes
    }


@dataclasses.dataclass
class _Run:
    """One attempt at scoring and joining."""

    request: ScoreRequest
    job: JobRecord
    config: WorkerConfig
    source: Source
    output: Output
    progress: Progress
    watcher: Watcher
    check_lock: Callable[[], None]
    keys: list[str] = dataclasses.field(default_factory=list)  # of the units listed so far
    shard_sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # of the whole shards under way

    def run(self, devices: list[str]) -> JobRecord:
        """Score what the ledger lacks and join the parts. Returns the job, with its renames to publish."""
        try:
            with ExitStack() as stack:
                revision = None
                if self.job.update or self.job.retry_errors:
                    old = self.output.tables(self.config.schema)
                    revision = Revision(
                        old,
                        self.job.settings.kept_names,
                        update=self.job.update,
                        retry_errors=self.job.retry_errors,
                    )
                    stack.callback(revision.close)
                files = listed_ahead(self.source, self.progress)
                stack.callback(_stop, files)
                wanted = revision.select(files, self.progress) if revision else map(Wanted, files)
                self._score(self._unfinished(units.cut(wanted)), devices)
                shutil.rmtree(self.config.crash_folder, ignore_errors=True)
                return self._join(revision)
        except CnnregError as error:
            raise self._stopped(error) from error
        except (OSError, sqlite3.OperationalError) as error:
            raise self._stopped(
                UnavailableError(f"can't write {self.output.name}: {describe(error)}")
            ) from error

    def _unfinished(self, listed: Iterable[Unit]) -> Iterator[Unit]:
        stored = self.config.parts.by_unit()
        for unit in listed:
            self.keys.append(unit.key)
            parts = stored.get(unit.key, [])
            done = sum(part.rows for part in parts)
            self.progress.resumed += done
            self.progress.resumed_errors += sum(part.errors for part in parts)
            if not (parts and parts[-1].last):
                first = unit.files[0]
                if first.stat and is_shard(first.path) and unit.members is None:
                    self.shard_sizes[unit.key] = first.stat.size
                yield dataclasses.replace(unit, done=done)

    def _start_workers(self, work: Iterable[Unit], devices: list[str]) -> Generator[Part]:
        if not self.request.ray:
            return score_here(self.config, work, devices)
        try:
            from cnnreg.service.batch.cluster import score_on_ray
        except ModuleNotFoundError:
            raise UsageError("--ray needs Ray: pip install 'cnnreg[ray]'") from None
        shared = [f"{self.output.ledger.folder}/{RUNNING}", self.source.location.root]
        return score_on_ray(self.config, work, self.request.ray, self.request.device, shared)

    def _score(self, work: Iterable[Unit], devices: list[str]) -> None:
        progress, checked = self.progress, time.monotonic()
        with closing(self._start_workers(work, devices)) as parts:
            for part in parts:
                progress.add(part.rows, part.errors)
                if part.last and part.unit in self.shard_sizes:
                    progress.add_shard(part.start + part.rows, self.shard_sizes.pop(part.unit))
                self.watcher.advanced(progress)
                if self._too_many_errors(at_least=ROWS_BEFORE_JUDGING):
                    break
                if time.monotonic() - checked > _SECONDS_BETWEEN_LOCK_CHECKS:
                    self.check_lock()
                    checked = time.monotonic()
            else:
                if not self._too_many_errors(at_least=1):
                    return
        raise self._drop_failing_parts()

    def _too_many_errors(self, at_least: int) -> bool:
        rows = self.progress.done  # kept rows too, or one bad new image would stop every update
        return rows >= at_least and self.progress.all_errors / rows > self.request.max_error_rate

    def _drop_failing_parts(self) -> InputError:
        """Remove the parts over the error limit, so that resuming tries them again. Returns the error."""
        parts, limit, progress = self.config.parts, self.request.max_error_rate, self.progress
        failing = [p for chain in parts.by_unit().values() for p in chain if p.errors > limit * p.rows]
        rows = parts.read(failing[0]).select(["source", "error"]).drop_null().to_pylist() if failing else []
        for part in failing:
            parts.remove(part)
        return InputError(
            f"{progress.all_errors:,} of {progress.done:,} images failed, which is over "
            f"--max-error-rate {limit:g}"
            + "".join(f" ({row['source']!r}: {row['error']})" for row in rows[:1])
        )

    def _join(self, revision: Revision | None) -> JobRecord:
        parts, schema, stored = self.config.parts, self.config.schema, self.config.parts.by_unit()
        if not all(stored.get(key) and stored[key][-1].last for key in self.keys):
            raise UnavailableError(f"some parts have gone from {parts.folder}")
        ordered = [part for key in self.keys for part in stored[key]]
        totals = Totals(passed_over=self.source.passed_over + sum(part.passed_over for part in ordered))
        ordered = [part for part in ordered if part.rows]

        def counted(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
            for table in tables:
                totals.images, totals.errors = totals.images + len(table), totals.errors + count_errors(table)
                yield table

        if self.output.is_folder and not revision and self.job.format == FORMAT:
            totals.images, totals.errors = sum(p.rows for p in ordered), sum(p.errors for p in ordered)
            moves = self.output.adopt(self.job, map(parts.path, ordered))
        else:
            tables = ahead(
                lambda part: upgraded(parts.read(part), schema), ordered, self.output.store.readers // 4
            )
            ranks = min(self.job.settings.top, len(self.config.versions[0].manifest.labels))
            if revision:
                totals.unreadable, totals.dropped = revision.add(tables), revision.count_dropped()
                self._check_loss(revision, ordered)
            merged = revision.tables(schema) if revision else tables
            moves = self.output.join(self.job, counted(merged), schema, ranks)
        if not totals.images:
            others = f"; {totals.passed_over:,} other files were passed over" * bool(totals.passed_over)
            raise InputError(f"there are no images in {self.source.location.name}{others}")
        return msgspec.structs.replace(self.job, format=FORMAT, moves=moves, totals=totals)

    def _check_loss(self, revision: Revision, parts: list[Part]) -> None:
        """Stop if many good rows would go. Failed images then get another try on resuming."""
        if self.request.allow_loss:
            return
        try:
            revision.check_loss()
        except ConflictError:
            for part in parts:
                if part.errors:
                    self.config.parts.remove(part)
            raise

    def _stopped(self, error: CnnregError) -> CnnregError:
        """Word the error of a stopped job, and forget the job if it has scored nothing."""
        resumable = type(error)(f"{error}. The job has stopped; the same command carries it on")
        if not self.progress.scored + self.progress.resumed:
            with suppress(CnnregError):
                if self.config.parts.hold_rows():  # stored, but not yet counted
                    return resumable
                self.check_lock()
                self.output.ledger.forget(RUNNING)
            return error
        return resumable
