"""`cnnreg tune`."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cnnreg.cli.options import device_option, json_option, option, registry_option
from cnnreg.cli.output import SOME_RECORDS_FAILED, print_json, print_table, printable, remark

if TYPE_CHECKING:
    from cnnreg.service.tuning import ProtocolMeasurement, Tuning


def _parse_percentage(_context: click.Context, _option: click.Parameter, text: str) -> float:
    try:
        if 50 <= (percentage := float(text.strip().removesuffix("%"))) < 100:
            return round(percentage / 100, 12)
    except ValueError:
        pass
    raise click.BadParameter(f"{text!r} is not a percentage from 50 to below 100, such as 99.5")


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("data", type=click.Path(path_type=Path))
@option(
    "--agreement",
    default="99.5",
    metavar="PERCENT",
    callback=_parse_percentage,
    help="How often a protocol that stops early must give the full one's top class.",
)
@option(
    "--tta",
    multiple=True,
    metavar="PROTOCOL|all",
    help="A protocol to tune; repeat for more.  [default: adaptive, adaptive-dense, adaptive-multi-scale]",
)
@option("--limit", type=click.IntRange(min=1), default=2000, help="The most images to use, chosen at random.")
@option("--dry-run", is_flag=True, help="Print the result, but leave the version's thresholds as they are.")
@device_option
@registry_option
@json_option
def tune(
    reference: str,
    data: Path,
    agreement: float,
    tta: tuple[str, ...],
    limit: int,
    dry_run: bool,
    device: str,
    location: str | None,
    as_json: bool,
) -> int:
    """Fit the adaptive protocols' thresholds to your images, and find the quickest protocol.

    DATA is a folder of images like those that the model will see, or any layout that `train` reads. It needs
    no labels. The thresholds are attached to the version, and running servers take them up.
    """
    import msgspec

    from cnnreg.registry import Registry
    from cnnreg.service import tuning
    from cnnreg.service.requests.ensemble import one_model

    registry = Registry(location)
    version = registry.resolve(one_model(reference, "be tuned"))
    if not dry_run:
        registry.check_writable()
    result = tuning.tune(
        registry,
        version,
        data,
        tta,
        agreement=agreement,
        limit=limit,
        device=device,
        remark=lambda message: remark(printable(message)),
    )
    (print_json if as_json else _print_tuning)(result)
    if not dry_run:
        registry.attach(version, "tuning", msgspec.structs.asdict(result))
        remark(f"{version} now uses these thresholds.")
    return SOME_RECORDS_FAILED if result.unreadable else 0


def _print_tuning(result: Tuning) -> None:
    click.echo(
        printable(
            f"{result.model} on {result.data}: fitted to {result.fitted_images:,} images and checked on "
            f"{result.checked_images:,} others, on {result.device}"
        )
    )
    labelled = result.protocols[0].top1 is not None
    header = ("PROTOCOL", "THRESHOLD", "AGREES IN CHECK", "AT LEAST (95%)", "VIEWS", "IMAGES/S")
    print_table((*header, *["TOP-1"] * labelled), map(_row, result.protocols))
    shown = min(result.target, *(each.fit.bound for each in result.protocols if each.fit))
    click.echo(f"\nThe quickest way to each protocol's top class, for {100 * shown:.4g}% of images or more:")
    rows = ((each.level, each.tta, f"{each.speedup:.1f}×") for each in result.quickest)
    print_table(("FOR", "USE", "SPEED-UP"), rows)
    if labelled:
        click.echo("\nThe quickest way to each accuracy:")
        print_table(("TOP-1", "USE", "IMAGES/S"), _frontier(result))
    click.echo("\nAn adaptive protocol keeps the top class only, not the other ranks or the probabilities.")


def _row(each: ProtocolMeasurement) -> list[str]:
    fit = each.fit
    fitted = (f"{fit.threshold:.3f}", f"{fit.agreement:.2%}", f"{fit.bound:.2%}") if fit else ("-",) * 3
    accuracy = [] if each.top1 is None else [f"{each.top1:.2%}"]
    return [each.tta, *fitted, f"{each.views:.1f}", f"{each.images_per_second:.2f}", *accuracy]


def _frontier(result: Tuning) -> list[tuple[str, ...]]:
    """The protocols that are more accurate than every quicker one."""
    rows, best = list[tuple[str, ...]](), -1.0
    for each in result.protocols:
        if each.top1 is not None and each.top1 > best:
            rows.append((f"{(best := each.top1):.2%}", each.tta, f"{each.images_per_second:.2f}"))
    return rows
