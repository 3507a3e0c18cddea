"""What `train` and `evaluate` do with --boxes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from cnnreg.cli.models import open_registry_with
from cnnreg.cli.output import SOME_RECORDS_FAILED, print_json, print_table, printable, remark
from cnnreg.errors import CnnregError, UsageError


def refuse_with_boxes(given: dict[str, object]) -> None:
    if unused := [name for name, value in given.items() if value]:
        raise UsageError(f"--boxes doesn't go with {' or '.join(unused)}")


def train_boxes(
    network: str | None,
    parent: str | None,
    note: str | None,
    location: str | None,
    as_json: bool,
    **settings: Any,
) -> None:
    if parent is None:
        raise UsageError("--boxes trains on a version's features; add --from, such as --from resnet50")
    from cnnreg.converters.boxes import run
    from cnnreg.datasets.boxes import open_boxes
    from cnnreg.service.locating.head import DETAILS

    open_boxes(settings["boxes"])  # refuse a bad file before an export, not after it
    registry = open_registry_with(location, parent)
    job = run.BoxJob(parent=registry.resolve(parent), **settings)
    backbone = job.parent.manifest.network
    if network not in (None, backbone):
        raise UsageError(f"{job.parent} is a {backbone}, not a {network}; with --boxes, leave NETWORK out")
    version = run.train_boxes(registry, job, _say)
    registry.annotate(version, note)
    if as_json:
        print_json({"model": str(version), "network": backbone, **version.manifest.details[DETAILS]})
    else:
        click.echo(version)


def evaluate_boxes(
    reference: str, data: Path, scales: Sequence[int], device: str, location: str | None, as_json: bool
) -> int:
    import msgspec

    from cnnreg.service.locating import evaluation
    from cnnreg.service.requests.operations import Locate

    registry = open_registry_with(location, *Locate.members(reference))
    version = registry.resolve(reference)
    result = evaluation.evaluate_boxes(registry, version, data, scales=scales, device=device, remark=_say)
    if as_json:
        print_json(result)
    else:
        click.echo(
            printable(f"{version} on {result.data}: {result.objects} objects in {result.images} images")
        )
        errors = (
            _error(result.top1_error, *result.top1_error_interval),
            _error(result.top5_error, *result.top5_error_interval),
        )
        header = ("METHOD", "TOP-1 ERROR (95% CI)", "TOP-5 ERROR (95% CI)", "mAP")
        print_table(header, [(result.tta, *errors, f"{result.map:.3f}")])
    try:
        registry.attach(version, "localisation", msgspec.json.decode(msgspec.json.encode(result)))
    except (CnnregError, OSError) as error:
        remark(f"Warning: the results were not attached to the version: {error}")
    return SOME_RECORDS_FAILED if result.unreadable else 0


def _error(share: float, low: float, high: float) -> str:
    return f"{share:.1%} ({100 * low:.1f}-{100 * high:.1f})"


def _say(message: str) -> None:
    remark(printable(message))
