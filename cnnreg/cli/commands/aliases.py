"""`alias`, `rollback` and `history`: choosing which version serves."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from cnnreg.cli.options import device_option, json_option, option, registry_option
from cnnreg.cli.output import print_json, print_table, printable, remark
from cnnreg.errors import ConflictError, UsageError

if TYPE_CHECKING:
    from cnnreg.registry import Registry, Route, Version
    from cnnreg.registry.aliases import Move


def _parse_share(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else float(text.removesuffix("%"))
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a percentage, such as 10 or 0.5") from None


expect_option = option(
    "--expect", metavar="VERSION|none", help="Change nothing unless the alias points at this version now."
)


@click.command()
@click.argument("reference", metavar="NAME@ALIAS")
@click.argument("version", required=False)
@option(
    "--share",
    callback=_parse_share,
    metavar="PERCENT",
    help="Send only this share of images to VERSION, as a canary.",
)
@expect_option
@option(
    "--gate",
    type=click.Path(path_type=Path),
    metavar="DATA",
    help="Move only if VERSION gets at least as many of these labelled images right as the current one.",
)
@option("--tta", default="center", metavar="PROTOCOL", help="The gate's test-time protocol.")
@device_option
@option("--remove", is_flag=True, help="Remove the alias.")
@option(
    "--force",
    is_flag=True,
    envvar="CNNREG_ALIAS_FORCE",
    show_envvar=True,
    help="With --remove: even if NAME alone would then mean another version.",
)
@registry_option
@json_option
def alias(
    reference: str,
    version: str | None,
    share: float | None,
    expect: str | None,
    gate: Path | None,
    tta: str,
    device: str,
    remove: bool,
    force: bool,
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

    typed = click.get_current_context().get_parameter_source
    if not gate and typed("tta") is ParameterSource.COMMANDLINE:
        raise UsageError("--tta is the protocol of a gate: add --gate DATA, or leave it out")
    if not remove and typed("force") is ParameterSource.COMMANDLINE:
        raise UsageError("--force goes only with --remove; leave it out")
    registry = Registry(location)
    expected = _expected(reference, expect)
    if version is None:
        if share is not None or gate or (expect and not remove):
            raise UsageError(f"say which VERSION {reference} should point at")
        if remove:
            aliases.remove(registry, reference, expect=expected, force=force)
    else:
        if remove:
            raise UsageError("give a VERSION or --remove, not both")
        number, share = _number(reference, version), 100 if share is None else share
        if gate and share > 0:
            current, candidate = aliases.contenders(registry, reference, number, expect=expected)
            _pass_gate(registry, current, candidate, gate, tta, device, as_json)
            expected = current.number  # the verdict is void if the alias has moved meanwhile
        if not aliases.move(registry, reference, number, share=share, expect=expected):
            remark("Nothing changed.")
    _print_route(reference, None if remove else registry.route(reference), as_json)


@click.command()
@click.argument("reference", metavar="NAME@ALIAS")
@expect_option
@registry_option
@json_option
def rollback(reference: str, expect: str | None, location: str | None, as_json: bool) -> None:
    """Bring back a removed alias, end its canary, or else return it to its previous version."""
    from cnnreg.registry import Registry, aliases

    registry = Registry(location)
    aliases.rollback(registry, reference, expect=_expected(reference, expect))
    _print_route(reference, registry.route(reference), as_json)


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


def _row(move: Move) -> tuple[object, ...]:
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


def _pass_gate(
    registry: Registry,
    current: Version,
    candidate: Version,
    data: Path,
    tta: str,
    device: str,
    as_json: bool,
) -> None:
    from cnnreg.service.evaluation import compare

    found = compare(
        registry,
        candidate,
        current,
        data,
        tta=tta,
        device=device,
        remark=lambda text: remark(printable(text)),
    )
    if as_json:
        print_json(found)
    else:
        rows = [
            ("current", current, f"{found.current_top1:.2%}"),
            ("candidate", candidate, f"{found.candidate_top1:.2%}"),
        ]
        print_table(("", "VERSION", "TOP-1"), rows)
        click.echo(
            f"Of {found.images} images under {found.tta}, the candidate fixed {found.fixed} "
            f"and broke {found.broke} (p = {found.p_value:.2g})."
        )
    if found.broke > found.fixed:
        raise ConflictError(printable(f"{candidate} is worse than {current} on {data}; nothing changed"))


def _print_route(reference: str, route: Route | None, as_json: bool) -> None:
    if as_json:
        stable, canary, share = (route.stable, route.canary, route.share) if route else (None, None, 0)
        print_json(
            {
                "alias": reference,
                "model": stable and str(stable),
                "canary": canary and str(canary),
                "share": share,
            }
        )
    elif route is None:
        click.echo(f"Removed {reference}.")
    else:
        trial = f", and {route.share:g}% of images to {route.canary}" if route.canary else ""
        click.echo(f"{reference} → {route.stable}{trial}")
