"""What a command means, given the ledger: a new job, the rest of an old one, or a refusal."""

import uuid
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import msgspec

from cnnreg.datasets.samples import as_text
from cnnreg.errors import CnnregError, ConflictError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.batch.ledger import FINISHED, RUNNING, JobRecord, ScoreSettings
from cnnreg.service.batch.outputs import Output
from cnnreg.service.batch.sources import Location
from cnnreg.service.inference import protocols
from cnnreg.service.requests.ensemble import Ensemble, as_routed
from cnnreg.service.requests.operations import DEFAULT_TOP, Classify
from cnnreg.storage import store_for

_OPTIONS = ("column", "tta", "scales", "top", "probabilities", "features", "keep")
_ROWS_COMPARED = 32  # to recognise a folder that has moved


@dataclass(frozen=True, kw_only=True)
class ScoreRequest:
    """The arguments of `cnnreg score`."""

    reference: str
    source: str
    output: str
    column: str | None = None
    tta: str | None = None
    scales: tuple[int, ...] = ()
    top: int | None = None
    probabilities: bool = False
    features: bool = False
    keep: tuple[str, ...] = ()
    overwrite: bool = False
    update: bool = False
    retry_errors: bool = False
    allow_loss: bool = False
    max_error_rate: float = 1.0
    device: str = "auto"
    ray: str | None = None

    @property
    def revises(self) -> bool:
        return self.update or self.retry_errors


class JobPlan(NamedTuple):
    job: JobRecord
    versions: Sequence[Version]  # with the job's thresholds
    resumed: bool = False


def plan(request: ScoreRequest, registry: Registry, source: Location, output: Output) -> JobPlan:
    """Decide whether to start, resume or update the job. Only reads the ledger."""
    if request.overwrite and request.revises:
        raise UsageError("--overwrite starts again, so it can't go with --update or --retry-errors")

    running = output.ledger.load(RUNNING)
    # The command that began an overwrite resumes it; on any other job, --overwrite starts again.
    if running and (running.overwrite or not request.overwrite):
        versions, differences = _compare(request, registry, running, _is_same_source(source, running, output))
        if not differences:
            return JobPlan(_with_flags(running, request), versions, resumed=True)
        if not request.overwrite and (running.moves or output.ledger.parts(running).hold_rows()):
            raise _mismatch(f"the unfinished job for {output.name}", differences)

    if output.exists() and not request.overwrite:
        finished = output.ledger.load(FINISHED)
        if finished is None:
            raise ConflictError(
                f"{output.name} exists, with no record of a job; pass --overwrite to replace it"
            )
        if not request.revises:
            raise ConflictError(f"{output.name} is finished; pass --update, --retry-errors or --overwrite")
        versions, differences = _compare(
            request, registry, finished, _is_same_source(source, finished, output)
        )
        if differences:
            raise _mismatch(output.name, differences)
        return JobPlan(_new_job(request, finished.reference, finished.settings, versions, source), versions)

    if not request.overwrite and output.holds_other_files():
        raise ConflictError(
            f"{output.name} holds other files; name a new folder, or pass --overwrite to share it"
        )
    versions = Ensemble.resolve(request.reference, registry.route).versions
    job = _new_job(request, request.reference, _settings(request, versions), versions, source)
    return JobPlan(msgspec.structs.replace(job, update=False, retry_errors=False), versions)


def _new_job(
    request: ScoreRequest,
    reference: str,
    settings: ScoreSettings,
    versions: Sequence[Version],
    source: Location,
) -> JobRecord:
    return JobRecord(
        run=uuid.uuid4().hex[:8],
        reference=reference,
        settings=settings,
        real_source=source.real,
        thresholds={str(version): dict(version.thresholds) for version in versions},
        default_tta=versions[0].manifest.default_protocol,
        overwrite=request.overwrite,
        update=request.update,
        retry_errors=request.retry_errors,
    )


def _is_same_source(source: Location, job: JobRecord, output: Output) -> bool:
    """Whether the job's source is this one, by whatever path: relative, linked, mounted or moved."""
    name = job.settings.source
    if name == _source_name(source.name) or source.real == job.real_source:
        return True
    if job.real_source is None:  # format 1 doesn't say from where its relative path started
        with suppress(CnnregError):
            if Location(name or ".").real == source.real:
                return True
    if (prefix := source.prefix_under(name)) is None or not output.exists():
        return False
    with closing(output.tables()) as tables:
        rows = [row for table in islice(tables, 1) for row in table[:_ROWS_COMPARED].to_pylist()]
    stamps = {row["shard"] or row["source"]: row["stamp"] for row in rows}
    if not all(file.startswith(prefix) for file in stamps):  # they are a list's, which is no folder
        return False
    stamps = {file.removeprefix(prefix): stamp for file, stamp in stamps.items()}
    found = {file: store_for(source.root).stat(f"{source.root}/{file}") for file in stamps}
    return 2 * sum(stat.stamp == stamps[file] for file, stat in found.items() if stat) > len(stamps)


def _source_name(typed: str) -> str:
    return as_text(typed).removeprefix("./").rstrip("/")


def _with_settings(request: ScoreRequest, settings: ScoreSettings) -> ScoreRequest:
    """The request, with the output's settings in place of the options that it leaves out."""
    left_out = (name for name in _OPTIONS if not getattr(request, name))
    if request.tta not in (None, settings.tta):  # the scales belong to the other protocol
        left_out = (name for name in left_out if name != "scales")
    return replace(request, **{name: getattr(settings, name) for name in left_out})


def _with_flags(job: JobRecord, request: ScoreRequest) -> JobRecord:
    if not (job.update or job.retry_errors):
        return job
    update, retry_errors = job.update or request.update, job.retry_errors or request.retry_errors
    return msgspec.structs.replace(job, update=update, retry_errors=retry_errors)


def _settings(request: ScoreRequest, versions: Sequence[Version]) -> ScoreSettings:
    manifests = [version.manifest for version in versions]
    operation = Classify(request.tta, probabilities=request.probabilities, features=request.features)
    tta = operation.protocol_name(versions)
    for manifest in manifests:
        protocols.choose(tta, manifest, request.scales)
    return ScoreSettings(
        model="+".join(map(str, versions)),
        graphs=tuple(manifest.files[CLASSIFIER].sha256 for manifest in manifests),
        source=_source_name(request.source),
        column=request.column,
        tta=tta,
        scales=request.scales,
        top=request.top or DEFAULT_TOP,
        probabilities=request.probabilities,
        features=request.features,
        keep=tuple(dict.fromkeys(request.keep)),
    )


def _compare(
    request: ScoreRequest, registry: Registry, job: JobRecord, same_source: bool
) -> tuple[Sequence[Version], list[str]]:
    """The versions that the request means for this job, and the settings in which the two differ."""
    if request.reference == job.reference:
        routes = Ensemble.resolve(job.settings.model, registry.route).routes
        found = [as_routed(each.stable, replace(each, default_tta=job.default_tta)) for each in routes]
    else:
        found = list(Ensemble.resolve(request.reference, registry.route).versions)
    versions = [replace(version, thresholds=job.thresholds.get(str(version), {})) for version in found]
    if request.revises:
        request = _with_settings(request, job.settings)
    before, now = map(msgspec.structs.asdict, (job.settings, _settings(request, versions)))
    differences = [
        f"{'--' * (name not in ('model', 'source'))}{name} {_show(before[name])}, not {_show(now[name])}"
        for name in before
        if before[name] != now[name] and name != "graphs" and not (name == "source" and same_source)
    ]
    if before["model"] == now["model"] and before["graphs"] != now["graphs"]:
        differences.append(f"another registry's {job.settings.model}")
    return versions, differences


def _show(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return (",".join(map(str, value)) if isinstance(value, tuple) else str(value or "")) or "unset"


def _mismatch(what: str, differences: list[str]) -> ConflictError:
    return ConflictError(
        f"{what} has {'; '.join(differences)}. Use its settings, or --overwrite to start again"
    )
