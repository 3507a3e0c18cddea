"""`alias`, `rollback` and `history`: choosing which version serves."""

from typing import TYPE_CHECKING

import click

from cnnreg.cli.options import json_option, option, registry_option
from cnnreg.cli.output import print_json, print_table, remark
from cnnreg.errors import UsageError

if TYPE_CHECKING:
    from cnnreg.registry import Registry
    from cnnreg.registry.aliases import Move

expect_option = option(
    "--expect", metavar="VERSION|none", help="Change nothing unless the alias points at this version now."
)


@click.command()
@click.argument("reference", metavar="NAME@ALIAS")
@click.argument("version", required=False)
@option(
    "--share",
    type=lambda text: float(str(text).removesuffix("%")),
    metavar="PERCENT",
    help="Send only this share of images to VERSION, as a canary.",
)
@expect_option
@option("--remove", is_flag=True, help="Remove the alias.")
@registry_option
@json_option
def alias(
    reference: str,
    version: str | None,
    share: float | None,
    expect: str | None,
    remove: bool,
    location: str | None,
    as_json: bool,
) -> None:
    """Point an alias at a VERSION; without one, say where it points.

    \b
    cnnreg alias resnet50@prod 4 --share 10    start a canary
    cnnreg alias resnet50@prod 4               promote it
    cnnreg rollback resnet50@prod              end it, or undo the promotion
    """
    from cnnreg.registry import Registry, aliases

    registry = Registry(location)
    expected = _expected(reference, expect)
    if version is not None:
        if remove:
            raise UsageError("give a VERSION or --remove, not both")
        number = _number(reference, version)
        made = aliases.move(
            registry, reference, number, share=100 if share is None else share, expect=expected
        )
        _report(registry, reference, made, as_json)
    elif remove:
        _report(registry, reference, aliases.remove(registry, reference, expect=expected), as_json)
    elif share is not None or expect is not None:
        raise UsageError(f"say which VERSION {reference} should point at")
    else:
        _print_route(registry, reference, as_json)


@click.command()
@click.argument("reference", metavar="NAME@ALIAS")
@expect_option
@registry_option
@json_option
def rollback(reference: str, expect: str | None, location: str | None, as_json: bool) -> None:
    """End an alias's canary, or else return it to its previous version."""
    from cnnreg.registry import Registry, aliases

    registry = Registry(location)
    made = aliases.rollback(registry, reference, expect=_expected(reference, expect))
    _report(registry, reference, made, as_json)


@click.command()
@click.argument("name", metavar="NAME[@ALIAS]")
@registry_option
@json_option
def history(name: str, location: str | None, as_json: bool) -> None:
    """Show who moved a model's aliases, when, from where and to where."""
    from cnnreg.registry import Registry, aliases

    moves = aliases.history(Registry(location), name)
    if not moves:
        remark(f"{name} has never had an alias")
    elif as_json:
        for move in moves:
            print_json(move)
    else:
        print_table(("WHEN (UTC)", "WHO", "ALIAS", "ACTION", "FROM", "TO"), map(_row, moves))


def _row(move: "Move") -> tuple[object, ...]:
    action = f"{move.action} {move.share:g}%" if move.share else move.action
    return (
        f"{move.time:%Y-%m-%d %H:%M:%S}",
        move.actor,
        move.alias,
        action,
        move.source or "-",
        move.target or "-",
    )


def _number(reference: str, version: str) -> int:
    """`3`, or `name:3` as `export` prints it."""
    from cnnreg.registry.aliases import parse_alias

    name = parse_alias(reference).name
    digits = version.strip().removeprefix(f"{name}:")
    if not (digits.isdecimal() and len(digits) < 10):
        raise UsageError(f"{version!r} is not a version of {name}: give a number, as 3 or {name}:3")
    return int(digits)


def _expected(reference: str, expect: str | None) -> int | None:
    from cnnreg.registry.aliases import ABSENT

    if expect is None:
        return None
    return ABSENT if expect.lower() == "none" else _number(reference, expect)


def _report(registry: "Registry", reference: str, move: "Move | None", as_json: bool) -> None:
    if move is None:
        remark("Nothing changed.")
        _print_route(registry, reference, as_json)
    elif move.target is not None:
        _print_route(registry, reference, as_json)
    elif as_json:
        print_json({"alias": reference, "model": None, "canary": None, "share": 0})
    else:
        click.echo(f"Removed {reference}, which pointed at {move.name}:{move.source}.")


def _print_route(registry: "Registry", reference: str, as_json: bool) -> None:
    route = registry.route(reference)
    if as_json:
        canary = route.canary and str(route.canary)
        print_json({"alias": reference, "model": str(route.stable), "canary": canary, "share": route.share})
    else:
        canary = f", and {route.share:g}% of images to {route.canary}" if route.canary else ""
        click.echo(f"{reference} → {route.stable}{canary}")
