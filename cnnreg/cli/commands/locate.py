"""`cnnreg locate`."""

import sys
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cnnreg.cli import options
from cnnreg.cli.models import are_many, open_registry_with
from cnnreg.cli.options import option
from cnnreg.cli.output import SOME_RECORDS_FAILED, print_json, printable, remark
from cnnreg.cli.remote import client_options

if TYPE_CHECKING:
    from cnnreg.client import Client
    from cnnreg.records import BoxRecord


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("images", metavar="IMAGE…", nargs=-1, required=True)
@option("--top", type=click.IntRange(min=1), help="The most boxes to report.  [default: 5; a detector's 100]")
@option(
    "--threshold",
    type=click.FloatRange(0, 1),
    help="The lowest confidence to report.  [default: 0; a detector's 0.3]",
)
@options.scales_option
@option(
    "--draw",
    type=click.Path(path_type=Path),
    metavar="FILE.png|FOLDER",
    help="Save the image under its boxes; several images need a folder.",
)
@options.json_option
@options.registry_option
@options.device_option
@client_options
def locate(
    reference: str,
    images: tuple[str, ...],
    top: int | None,
    threshold: float | None,
    scales: tuple[int, ...],
    draw: Path | None,
    as_json: bool,
    location: str | None,
    device: str,
    client: Client | None,
) -> None:
    """Find boxes around the objects in image files, here or through a server.

    A box is x0, y0, x1, y1 in pixels of the upright image. Boxes come from the version's class
    maps, unless `cnnreg train --boxes` gave it a regressor.
    """
    pictures: Sequence[Path] = ()
    if draw:
        from cnnreg.service.locating.drawing import destinations

        pictures = destinations(draw, images)
        pictures[0].parent.mkdir(parents=True, exist_ok=True)
    if client:
        records = client.locate(reference, images, top=top, threshold=threshold, scales=scales)
        _report(records, images, pictures, as_json)
        return

    from cnnreg.service.locating.locator import Locator
    from cnnreg.service.requests.operations import Locate

    registry = open_registry_with(location, *Locate.members(reference))
    with Locator(
        reference, registry=registry, scales=scales, device=device, for_load=are_many(images)
    ) as locator:
        remark(f"Device: {locator.engine.backend.description}")
        _report(locator.locate(images, top=top, threshold=threshold), images, pictures, as_json)


def _report(
    records: Iterable[BoxRecord], images: Sequence[str], pictures: Sequence[Path], as_json: bool
) -> None:
    failed = False
    for record, image, picture in zip_longest(records, images, pictures):
        (print_json if as_json else _print_record)(record)
        failed |= record.error is not None
        if picture and record.error is None:
            from cnnreg.inputs import encoded
            from cnnreg.service.locating.drawing import draw

            draw(encoded(image), record.boxes).save(picture)
            remark(printable(f"Saved {picture}"))
    if failed:
        sys.exit(SOME_RECORDS_FAILED)


def _print_record(record: BoxRecord) -> None:
    if record.error is not None:
        click.echo(printable(f"{record.source}: {record.error}"))
        return
    model = f"{record.model}, UNTRAINED" if record.untrained else record.model
    click.echo(f"{printable(record.source)}  ({model}, {record.tta})")
    for found in record.boxes:
        corners = " ".join(f"{edge:5.0f}" for edge in found.box)
        click.echo(f"  {found.probability:6.1%} {corners}  {printable(found.label)}")
    if not record.boxes:
        click.echo("  nothing found")
