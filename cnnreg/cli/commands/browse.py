"""`list`, `show` and `pull`: reading the registry."""

from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

import click

from cnnreg.cli.history import print_attachments, print_events
from cnnreg.cli.options import json_option, option, registry_option
from cnnreg.cli.output import plain_fields, print_json, print_table, printable, remark
from cnnreg.errors import listing

if TYPE_CHECKING:
    from cnnreg.registry import Summary, Version
    from cnnreg.registry.manifest import Preprocessing
    from cnnreg.registry.records import Accuracy

UNTRAINED = "UNTRAINED"
NOTE_WIDTH = 50  # characters in a list; `show` has the whole note


@click.command("list")
@click.argument("name", required=False)
@option("--deleted", is_flag=True, help="List the versions that can be restored instead.")
@registry_option
@json_option
def list_versions(name: str | None, deleted: bool, location: str | None, as_json: bool) -> None:
    """List the registry's versions, or those of one NAME."""
    from cnnreg.registry import Registry

    registry = Registry(location)
    summaries = registry.versions(name, deleted=deleted)
    if name and not summaries and not deleted:
        registry.resolve(name)  # says which names exist
    if not summaries:
        hint = "" if deleted else "; add one with `cnnreg export resnet50`"
        remark(f"{registry} has no {'deleted ' * deleted}versions{hint}")
    elif as_json:
        for summary in summaries:
            print_json(summary)
    else:
        when = "DELETED (UTC)" if deleted else "CREATED (UTC)"
        print_table(("VERSION", "NETWORK", "WEIGHTS", when, "TOP-1", "ALIASES", "NOTE"), map(_row, summaries))


def _row(summary: Summary) -> tuple[object, ...]:
    time = (summary.deleted or summary.created).isoformat(" ")[:16]
    weights, note = summary.origin if summary.trained else UNTRAINED, summary.note or ""
    note = note if len(note) <= NOTE_WIDTH else f"{note[: NOTE_WIDTH - 1]}…"
    return (
        summary,
        summary.network,
        weights,
        time,
        _accuracy(summary.accuracy),
        ", ".join(summary.alias_labels),
        note,
    )


def _accuracy(accuracy: Accuracy | None) -> str:
    """With what it was measured on, as two versions' figures may not be comparable."""
    if accuracy is None:
        return "-"
    data = PurePath(accuracy.data).name or accuracy.data if accuracy.data else "held out"
    return f"{accuracy.top1:.1%} ({', '.join(filter(None, [data, accuracy.tta]))})"


@click.command()
@click.argument("reference", metavar="REF")
@registry_option
@json_option
def show(reference: str, location: str | None, as_json: bool) -> None:
    """Describe a version: its manifest, aliases, measurements and history."""
    import msgspec

    from cnnreg.registry import Registry, history

    registry = Registry(location)
    version = registry.resolve(reference)
    summary = registry.summary(version)
    attachments = registry.attachments(version)
    events = history.events(registry, str(version))
    if as_json:
        print_json(
            {
                **msgspec.structs.asdict(summary),
                "manifest": version.manifest,
                "attachments": attachments,
                "history": events,
            }
        )
        return
    facts = list(_facts(version, summary))
    width = max(len(title) for title, _ in facts)
    for title, text in facts:
        if text:
            click.echo(printable(f"{title:{width}}  {text}"))
    if attachments:
        click.echo()
        print_attachments(attachments)
    click.echo()
    print_events(events)


def _facts(version: Version, summary: Summary) -> Iterator[tuple[str, object]]:
    manifest, origin, steps = version.manifest, version.manifest.origin, version.manifest.preprocessing
    yield "version", version
    yield "aliases", ", ".join(summary.alias_labels)
    yield "note", summary.note
    yield "created", f"{version.created:%Y-%m-%d %H:%M:%S} UTC"
    yield "network", manifest.network
    yield "options", plain_fields(manifest.network_options)
    yield "weights", origin.kind if manifest.trained else f"{UNTRAINED}: its answers are random"
    yield from (("source", origin.source), ("licence", origin.licence), ("parent", origin.parent))
    yield (
        "classes",
        f"{len(manifest.labels)}: {listing(manifest.labels, most=5)}"
        if manifest.labels
        else "none: a backbone, which gives features",
    )
    yield "scores", "independent sigmoids" if manifest.activation == "sigmoid" else None
    yield "input", _input(steps)
    yield "protocol", manifest.default_protocol
    yield "scales", ", ".join(map(str, manifest.scales))
    yield from ((maker, plain_fields(details)) for maker, details in manifest.details.items())
    for filename, blob in manifest.files.items():
        yield "file", f"{filename}, {blob.size:,} bytes, SHA-256 {blob.sha256}"


def _input(steps: Preprocessing) -> str:
    (height, width), (crop_height, crop_width) = steps.resize_size, steps.crop_size
    if steps.fit == "crop" and (height, crop_height) == (width, crop_width):
        sizes = f"short side {height}, crop {crop_height}"
    else:
        verb = {"crop": "cover", "squash": "squash to", "pad": "pad to"}[steps.fit]
        sizes = f"{verb} {width}×{height}, crop {crop_width}×{crop_height}"
    return f"{sizes}, {steps.interpolation}" + ", colours as stored" * (steps.colours == "stored")


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@option("--force", is_flag=True, help="Replace another model's files in DIR.")
@registry_option
@json_option
def pull(reference: str, folder: Path, force: bool, location: str | None, as_json: bool) -> None:
    """Copy a version's graphs, weights and manifest.json into a folder."""
    from cnnreg.registry import Registry
    from cnnreg.registry.pull import pull as pull_version

    registry = Registry(location)
    version = registry.resolve(reference)
    paths = pull_version(registry, version, folder.expanduser(), force=force)
    if not version.manifest.trained:
        remark(f"{version} is untrained: its answers are random")
    if as_json:
        print_json(
            {"model": str(version), "trained": version.manifest.trained, "files": list(map(str, paths))}
        )
    else:
        click.echo(printable(f"{version} → {folder}: {listing(path.name for path in paths)}"))
