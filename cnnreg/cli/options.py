"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

# These flags mean something else in other commands, so their variables carry the command's name.
_OWN_VARIABLES = (
    *("CNNREG_EVALUATE_BOXES", "CNNREG_EVALUATE_TTA", "CNNREG_IMPORT_LABELS"),
    *("CNNREG_LOCATE_TOP", "CNNREG_REPORT_OUTPUT", "CNNREG_SCORE_OUTPUT"),
    *("CNNREG_TUNE_DRY_RUN", "CNNREG_TUNE_LIMIT", "CNNREG_TUNE_TTA", "CNNREG_UI_PORT"),
)


def option[Command: Callable[..., Any]](
    flag: str, *names: str, **settings: Any
) -> Callable[[Command], Command]:
    """A click option that is also read from CNNREG_<FLAG>, or CNNREG_<COMMAND>_<FLAG>."""
    name = flag.removeprefix("--").split("/")[0].replace("-", "_").upper()

    def add_to(command: Command) -> Command:
        own = f"CNNREG_{command.__name__.strip('_').upper()}_{name}"
        variable = own if own in _OWN_VARIABLES else f"CNNREG_{name}"
        usual = {"envvar": variable, "show_envvar": variable == own, "show_default": True}
        return click.option(flag, *names, **{**usual, **settings})(command)

    return add_to


def _parse_scales(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, ...]:
    try:
        return tuple(int(scale) for scale in (text or "").replace(",", " ").split())
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of whole numbers, such as 224,256,384") from None


def _parse_note(_context: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    from cnnreg.registry.references import checked_note

    return checked_note(text)


note_option = option("--note", callback=_parse_note, help="Why, for `cnnreg history`.")
registry_option = option(
    "--registry",
    "location",
    metavar="FOLDER|URL",
    help="The registry: a folder or a database URL.  [default: in your data directory]",
)
json_option = option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
device_option = option("--device", default="auto", metavar="auto|cpu|cuda[:N]", help="Where to compute.")
tta_option = option("--tta", metavar="PROTOCOL", help="The test-time protocol.  [default: the version's own]")
scales_option = option(
    "--scales", metavar="N,N…", callback=_parse_scales, help="Short sides for dense and multi-scale."
)
top_option = option("--top", type=click.IntRange(min=1), default=5, help="How many classes to report.")
