"""`alias` and `rollback`: choosing which version serves."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click
from click.core import ParameterSource

from cnnreg.cli.options import device_option, json_option, note_option, option, registry_option
from cnnreg.cli.output import print_json, printable, remark
from cnnreg.errors import ConflictError, NotFoundError, UsageError

if TYPE_CHECKING:
    from cnnreg.registry import Registry, Route, Version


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
@option(
    "--shadow",
    callback=_parse_share,
    metavar="PERCENT",
    help="Also run VERSION on this share of images, without answering from it; see `cnnreg status`.",
)
@option(
    "--default-tta",
    metavar="PROTOCOL|none",
    help="The test-time protocol for callers of the alias who name none.",
)
@expect_option
@option(
    "--gate",
    type=click.Path(path_type=Path),
    metavar="DATA",
    help="Move only if VERSION is right as often as the current one on these labelled images, "
    "and has lost no class.",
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
@note_option
@registry_option
@json_option
def alias(
    reference: str,
    version: str | None,
    share: float | None,
    shadow: float | None,
    default_tta: str | None,
    expect: str | None,
    gate: Path | None,
    tta: str,
    device: str,
    remove: bool,
    force: bool,
    note: str | None,
    location: str | None,
    as_json: bool,
) -> None:
    """Point an alias at a VERSION; without one, say where it points.

    \b
    cnnreg alias resnet50@prod 4 --shadow 10   try it without answering from it
    cnnreg alias resnet50@prod 4 --share 10    make it a canary
    cnnreg alias resnet50@prod 4               promote it
    cnnreg rollback resnet50@prod              end the trial, or undo the promotion
    """
    from cnnreg.registry import Registry, aliases

    typed = click.get_current_context().get_parameter_source
    if not gate and typed("tta") is ParameterSource.COMMANDLINE:
        raise UsageError("--tta is the protocol of a gate: add --gate DATA, or leave it out")
    if not remove and typed("force") is ParameterSource.COMMANDLINE:
        raise UsageError("--force goes only with --remove; leave it out")
    if share is not None and shadow is not None:
        raise UsageError("a version is a canary or a shadow: give --share or --shadow, not both")
    if remove and (version or default_tta):
        raise UsageError(f"give {'a VERSION' if version else '--default-tta'} or --remove, not both")
    registry, expected = Registry(location), _expected(reference, expect)
    protocol = "" if default_tta and default_tta.lower() == "none" else default_tta
    percent, changed = share if shadow is None else shadow, True
    if version is not None:
        number, percent = _number(reference, version), 100 if percent is None else percent
        _check_default_tta(registry, reference, protocol, number, alone=percent == 100 and shadow is None)
        if gate and percent > 0:
            current, candidate = aliases.contenders(registry, reference, number, expect=expected)
            _pass_gate(registry, reference, current, candidate, gate, tta, device, as_json)
            expected = current.number  # the verdict is void if the alias has moved meanwhile
        changed = bool(
            aliases.move(
                registry,
                reference,
                number,
                share=percent,
                shadow=shadow is not None,
                default_tta=protocol,
                expect=expected,
                note=note,
            )
        )
    elif percent is not None or gate:
        raise UsageError(f"say which VERSION {reference} should point at")
    elif remove:
        aliases.remove(registry, reference, expect=expected, force=force, note=note)
    elif protocol is not None:
        _check_default_tta(registry, reference, protocol)
        changed = bool(aliases.set_default_tta(registry, reference, protocol, expect=expected, note=note))
    elif expect or typed("note") is ParameterSource.COMMANDLINE:
        raise UsageError(f"say which VERSION {reference} should point at")
    if not changed:
        remark("Nothing changed.")
    _print_route(reference, None if remove else registry.route(reference), as_json)


@click.command()
@click.argument("reference", metavar="NAME@ALIAS")
@expect_option
@note_option
@registry_option
@json_option
def rollback(
    reference: str, expect: str | None, note: str | None, location: str | None, as_json: bool
) -> None:
    """Bring back a removed alias, end its canary or shadow, or else return it to its previous version."""
    from cnnreg.registry import Registry, aliases

    registry = Registry(location)
    aliases.rollback(registry, reference, expect=_expected(reference, expect), note=note)
    _print_route(reference, registry.route(reference), as_json)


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


def _check_default_tta(
    registry: Registry,
    reference: str,
    protocol: str | None,
    number: int | None = None,
    *,
    alone: bool = False,
) -> None:
    """Raise if the default, new or kept, doesn't suit version `number` or, unless `alone`, the others."""
    from cnnreg.registry.aliases import parse_alias

    name, route = parse_alias(reference).name, None
    with suppress(NotFoundError):  # a new alias
        route = registry.route(reference)
    if not (wanted := route.default_tta if route and protocol is None else protocol):
        return
    from cnnreg.service.inference import protocols

    versions = list(route.roles.values()) if route and protocol and not alone else []
    for version in versions + ([] if number is None else [registry.resolve(f"{name}:{number}")]):
        try:
            protocols.choose(wanted, version.manifest)
        except UsageError as error:
            raise UsageError(
                f"{version} can't have the default of {reference}: {error}; choose with --default-tta"
            ) from None


def _pass_gate(
    registry: Registry,
    reference: str,
    current: Version,
    candidate: Version,
    data: Path,
    tta: str,
    device: str,
    as_json: bool,
) -> None:
    import msgspec

    from cnnreg.cli.figures import print_comparison
    from cnnreg.registry.aliases import record_gate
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
    print_comparison(found, as_json)
    record_gate(registry, reference, current, candidate, msgspec.to_builtins(found), found.refusal)
    if found.refusal:
        raise ConflictError(printable(f"{found.refusal}; nothing changed"))


def _print_route(reference: str, route: Route | None, as_json: bool) -> None:
    if as_json:
        names = {role: str(version) for role, version in route.roles.items()} if route else {}
        print_json(
            {
                "alias": reference,
                "model": names.get("stable"),
                "canary": names.get("canary"),
                "share": route.share if route else 0,
                "shadow": names.get("shadow"),
                "default_tta": route and route.default_tta,
            }
        )
    elif route is None:
        click.echo(f"Removed {reference}.")
    else:
        text = f"{reference} → {route.stable}"
        if route.canary:
            text += f", and {route.share:g}% of images to {route.canary}"
        if route.shadow:
            text += f", with {route.shadow} as a shadow on {route.share:g}% of images"
        click.echo(f"{text}; the default protocol is {route.default_tta}" if route.default_tta else text)
