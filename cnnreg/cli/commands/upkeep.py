"""`delete`, `restore`, `gc`, `verify` and `migrate`: looking after the registry."""

from datetime import timedelta

import click

from cnnreg.cli.options import json_option, note_option, option, registry_option
from cnnreg.cli.output import print_json, print_table
from cnnreg.errors import IntegrityError, listing


@click.command()
@click.argument("reference", metavar="NAME:NUMBER")
@note_option
@registry_option
@json_option
def delete(reference: str, note: str | None, location: str | None, as_json: bool) -> None:
    """Delete a version; `restore` undoes that until `gc` has removed it."""
    from cnnreg.registry import Registry, upkeep

    version = upkeep.delete(Registry(location), reference, note)
    if as_json:
        print_json({"model": str(version), "deleted": True})
    else:
        click.echo(f"Deleted {version}; `cnnreg restore {version}` brings it back.")


@click.command()
@click.argument("reference", metavar="NAME:NUMBER")
@note_option
@registry_option
@json_option
def restore(reference: str, note: str | None, location: str | None, as_json: bool) -> None:
    """Bring back a deleted version."""
    from cnnreg.registry import Registry, upkeep

    version = upkeep.restore(Registry(location), reference, note)
    if as_json:
        print_json({"model": str(version), "deleted": False})
    else:
        click.echo(f"Restored {version}.")


@click.command()
@option(
    "--spare-days",
    type=click.IntRange(0, 36_500),
    default=7,
    metavar="DAYS",
    help="Spare what was deleted or written in these last days.",
)
@option("--dry-run", is_flag=True, help="Only say what would go.")
@option("--adopt", is_flag=True, help="Declare that no other copy of this database uses its files any more.")
@registry_option
@json_option
def gc(spare_days: int, dry_run: bool, adopt: bool, location: str | None, as_json: bool) -> None:
    """Remove deleted versions and unused files for good."""
    from cnnreg.registry import Registry, upkeep

    gone = upkeep.collect_garbage(Registry(location), timedelta(spare_days), dry_run=dry_run, adopt=adopt)
    if as_json:
        print_json(gone)
    else:
        click.echo(
            f"{'Would remove' if dry_run else 'Removed'} versions: {listing(gone.versions)}; "
            f"files: {gone.files} ({gone.size / 1e6:,.1f} MB)."
        )


@click.command()
@registry_option
@json_option
def verify(location: str | None, as_json: bool) -> None:
    """Find missing or altered files; exits with 1 if there are any."""
    from cnnreg.registry import Registry, upkeep

    report = upkeep.verify(Registry(location))
    if as_json:
        print_json(report)
    elif report.problems:
        rows = ((found.model, found.file, found.problem, found.location) for found in report.problems)
        print_table(("VERSION", "FILE", "PROBLEM", "STORED AS"), rows)
    else:
        click.echo(f"All is whole. Versions: {report.versions}; files: {report.files}.")
    if damaged := dict.fromkeys(found.model for found in report.problems):
        raise IntegrityError(
            f"damaged versions: {listing(damaged)}; put the files back from a backup, "
            "or delete the versions and make them again"
        )


@click.command()
@registry_option
@json_option
def migrate(location: str | None, as_json: bool) -> None:
    """Bring the registry to this release's format now, as its first write would.

    Upgrade the servers first: an older release can't follow it afterwards.
    """
    from cnnreg.registry import Registry
    from cnnreg.registry.schema import FORMAT

    registry = Registry(location)
    found = registry.database.migrate()
    if as_json:
        print_json({"from": found, "to": FORMAT})
    elif found == FORMAT:
        click.echo(f"{registry} has format {FORMAT} already.")
    else:
        click.echo(f"Migrated {registry} from format {found} to {FORMAT}.")
