"""`list`, `show` and `pull`: reading the registry."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cnnreg.cli.options import json_option, option, registry_option
from cnnreg.cli.output import print_json, print_table, printable, remark
from cnnreg.errors import listing

if TYPE_CHECKING:
    from cnnreg.registry import Summary, Version

UNTRAINED = "UNTRAINED"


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
        print_table(
            ("VERSION", "NETWORK", "WEIGHTS", "DELETED (UTC)" if deleted else "CREATED (UTC)", "ALIASES"),
            map(_row, summaries),
        )


def _row(summary: Summary) -> tuple[object, ...]:
    time = (summary.deleted or summary.created).isoformat(" ")[:16]
    return summary, summary.network, summary.origin if summary.trained else UNTRAINED, time, _aliases(summary)


def _aliases(summary: Summary) -> str:
    canaries = (f"{alias} ({share:g}% canary)" for alias, share in summary.canaries.items())
    return ", ".join([*summary.aliases, *canaries])


@click.command()
@click.argument("reference", metavar="REF")
@registry_option
@json_option
def show(reference: str, location: str | None, as_json: bool) -> None:
    """Describe a version: its manifest, aliases and measurements."""
    import msgspec

    from cnnreg.registry import Registry

    registry = Registry(location)
    version = registry.resolve(reference)
    summary = registry.summary(version)
    attachments = registry.attachments(version)
    if as_json:
        print_json(
            {**msgspec.structs.asdict(summary), "manifest": version.manifest, "attachments": attachments}
        )
        return
    facts = [*_facts(version, summary), *((found.kind, _fields(found.result)) for found in attachments)]
    width = max(len(title) for title, _ in facts)
    for title, text in facts:
        if text:
            click.echo(printable(f"{title:{width}}  {text}"))


def _facts(version: Version, summary: Summary) -> Iterator[tuple[str, object]]:
    manifest, origin, steps = version.manifest, version.manifest.origin, version.manifest.preprocessing
    yield "version", version
    yield "aliases", _aliases(summary)
    yield "created", f"{version.created:%Y-%m-%d %H:%M:%S} UTC"
    yield "network", manifest.network
    yield "options", _fields(manifest.network_options)
    yield "weights", origin.kind if manifest.trained else f"{UNTRAINED}: its answers are random"
    yield from (("source", origin.source), ("licence", origin.licence), ("parent", origin.parent))
    yield "classes", f"{len(manifest.labels)}: {listing(manifest.labels, most=5)}"
    yield "input", f"short side {steps.resize}, crop {steps.crop}"
    yield "protocol", manifest.default_protocol
    yield "scales", ", ".join(map(str, manifest.scales))
    yield from ((maker, _fields(details)) for maker, details in manifest.details.items())
    for filename, blob in manifest.files.items():
        yield "file", f"{filename}, {blob.size:,} bytes, SHA-256 {blob.sha256}"


def _fields(value: object) -> str:
    """The plain fields of a result; `--json` has the nested ones too."""
    if not isinstance(value, dict):
        return str(value)
    return ", ".join(
        f"{key} {item:.4g}" if isinstance(item, float) else f"{key} {item}"
        for key, item in value.items()
        if isinstance(item, str | int | float)
    )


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
