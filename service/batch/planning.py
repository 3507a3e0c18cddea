"""What a command means, given the ledger: a new job, the rest of an old one, or a refusal."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from cnnreg.errors import ConflictError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER
from cnnreg.service.batch.ledger import FINISHED, RUNNING, Job, Settings
from cnnreg.service.batch.outputs import Output
from cnnreg.service.batch.sources import as_text
from cnnreg.service.inference import protocols
from cnnreg.service.requests.ensemble import Ensemble
from cnnreg.service.requests.operations import Classify


@dataclass(frozen=True, kw_only=True)
class Request:
    """The arguments of `cnnreg score`."""

    reference: str
    source: str
    output: str
    column: str | None = None
    tta: str | None = None
    scales: tuple[int, ...] = ()
    top: int = 5
    probabilities: bool = False
    features: bool = False
    overwrite: bool = False
    update: bool = False
    retry_errors: bool = False
    allow_loss: bool = False
    max_error_rate: float = 1.0
    device: str = "auto"
    ray: str | None = None


class Plan(NamedTuple):
    job: Job
    versions: Sequence[Version]
    resumed: bool = False


def plan(request: Request, registry: Registry, output: Output) -> Plan:
    """It changes nothing."""
    revises = request.update or request.retry_errors
    if request.overwrite and revises:
        raise UsageError("--overwrite starts again, so it can't go with --update or --retry-errors")

    running = output.ledger.load(RUNNING)
    # The command that began an overwrite resumes it; on any other job, --overwrite starts again.
    if running and (running.overwrite or not request.overwrite):
        versions, differences = _compare(request, registry, running)
        if not differences:
            return Plan(_with_flags(running, request), versions, resumed=True)
        if not request.overwrite and (running.moves or output.ledger.parts(running).hold_rows()):
            raise _mismatch(f"the unfinished job for {output.name}", differences)

    if output.exists() and not request.overwrite:
        finished = output.ledger.load(FINISHED)
        if finished is None:
            raise ConflictError(
                f"{output.name} exists, with no record of a job; pass --overwrite to replace it"
            )
        if not revises:
            raise ConflictError(f"{output.name} is finished; pass --update, --retry-errors or --overwrite")
        versions, differences = _compare(request, registry, finished)
        if differences:
            raise _mismatch(output.name, differences)
        flags = {"update": request.update, "retry_errors": request.retry_errors}
        return Plan(_new_job(finished.reference, finished.settings, **flags), versions)

    if not request.overwrite and output.holds_other_files():
        raise ConflictError(
            f"{output.name} holds other files; name a new folder, or pass --overwrite to share it"
        )
    versions = Ensemble.resolve(request.reference, registry.route).versions
    return Plan(
        _new_job(request.reference, _settings(request, versions), overwrite=request.overwrite), versions
    )


def _new_job(reference: str, settings: Settings, **flags: bool) -> Job:
    job = Job(run=uuid.uuid4().hex[:8], reference=reference, settings=settings)
    return msgspec.structs.replace(job, **flags)


def _with_flags(job: Job, request: Request) -> Job:
    if not (job.update or job.retry_errors):
        return job
    update, retry_errors = job.update or request.update, job.retry_errors or request.retry_errors
    return msgspec.structs.replace(job, update=update, retry_errors=retry_errors)


def _settings(request: Request, versions: Sequence[Version]) -> Settings:
    manifests = [version.manifest for version in versions]
    operation = Classify(request.tta, probabilities=request.probabilities, features=request.features)
    tta = operation.protocol_name(versions)
    for manifest in manifests:
        protocols.choose(tta, manifest, request.scales)
    return Settings(
        model="+".join(map(str, versions)),
        graphs=tuple(manifest.files[CLASSIFIER].sha256 for manifest in manifests),
        source=as_text(request.source).removeprefix("./").rstrip("/"),
        column=request.column,
        tta=tta,
        scales=request.scales,
        top=request.top,
        probabilities=request.probabilities,
        features=request.features,
    )


def _compare(request: Request, registry: Registry, job: Job) -> tuple[Sequence[Version], list[str]]:
    """The versions that the request means for this job, and the settings in which the two differ."""
    pinned = request.reference == job.reference
    versions = Ensemble.resolve(job.settings.model if pinned else request.reference, registry.route).versions
    before, now = map(msgspec.structs.asdict, (job.settings, _settings(request, versions)))
    differences = [
        f"{'--' * (name not in ('model', 'source'))}{name} {_show(before[name])}, not {_show(now[name])}"
        for name in before
        if before[name] != now[name] and name != "graphs"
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
