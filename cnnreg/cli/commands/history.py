"""`history` and `note`: the record of decisions."""

import click

from cnnreg.cli.history import print_events
from cnnreg.cli.options import json_option, option, registry_option
from cnnreg.cli.output import print_json, remark


@click.command()
@click.argument("reference", metavar="[NAME|NAME@ALIAS|NAME:NUMBER]", required=False)
@option("--last", type=click.IntRange(1, 10**9), metavar="N", help="Show only the newest N events.")
@registry_option
@json_option
def history(reference: str | None, last: int | None, location: str | None, as_json: bool) -> None:
    """Show who registered, deleted, gated and moved what, when and why."""
    from cnnreg.registry import Registry
    from cnnreg.registry.history import events

    registry = Registry(location)
    found = events(registry, reference, last=last)
    if not found:
        remark(f"{registry} has no history")
    elif as_json:
        for event in found:
            print_json(event)
    else:
        print_events(found)


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("text")
@registry_option
@json_option
def note(reference: str, text: str, location: str | None, as_json: bool) -> None:
    """Give a version a note, or with "" take it away. `history` keeps the earlier ones."""
    from cnnreg.registry import Registry

    registry = Registry(location)
    version = registry.resolve(reference)
    registry.annotate(version, text)
    if as_json:
        print_json({"model": str(version), "note": registry.summary(version).note})
    else:
        click.echo(f"Noted on {version}." if text.strip() else f"{version} has no note now.")
