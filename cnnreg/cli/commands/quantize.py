"""`cnnreg quantize`."""

from pathlib import Path

import click

from cnnreg.cli.models import open_registry_with
from cnnreg.cli.options import json_option, note_option, option, registry_option
from cnnreg.cli.output import print_json, printable, remark

_ENOUGH_TO_JUDGE = 200


def _percent(_context: click.Context, _option: click.Parameter, value: float) -> float:
    if not (value == 0 or 1 < value <= 100):  # 0.97 would let nearly anything through
        raise click.BadParameter("give a percentage, such as 97")
    return value


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("data", type=click.Path(exists=True, path_type=Path))
@option("--name", help="The name to register under.  [default: NAME-int8]")
@option("--held-out", type=click.IntRange(min=16), default=500, help="The most images to compare on.")
@option(
    "--min-agreement",
    type=float,
    default=95,
    callback=_percent,
    metavar="PERCENT",
    help="Register nothing if the copy gives its parent's top class less often.",
)
@note_option
@registry_option
@json_option
def quantize(
    reference: str,
    data: Path,
    name: str | None,
    held_out: int,
    min_agreement: float,
    location: str | None,
    as_json: bool,
    note: str | None,
) -> None:
    """Register an INT8 copy of a version, for CPUs.

    DATA is a data set or a plain folder of images like those that the model will see. A fifth of them, up to
    128, calibrate the copy; others check it against its parent. Prints the copy's reference.
    """
    import msgspec

    from cnnreg.converters import quantization

    registry = open_registry_with(location, reference)
    version, report = quantization.quantize(
        registry,
        reference,
        data,
        name=name,
        held_out=held_out,
        min_agreement=min_agreement / 100,
        remark=lambda message: remark(printable(message)),
    )
    registry.annotate(version, note)
    parent = version.manifest.origin.parent
    remark(
        f"{version} agrees with {parent} on {report.agreement:.1%} of {report.held_out_images} "
        f"held-out images; the top probability moves by {report.probability_change:.3f} on average."
    )
    if report.dense_agreement is not None:
        remark(f"On the whole images, as `dense` sees them, they agree on {report.dense_agreement:.1%}.")
    if report.held_out_images < _ENOUGH_TO_JUDGE:
        remark("So few images give only a rough figure: several hundred would be better.")
    if as_json:
        print_json({"model": str(version), "parent": parent, **msgspec.to_builtins(report)})
    else:
        click.echo(version)
