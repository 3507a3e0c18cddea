"""`cnnreg classify`."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

import click

from cnnreg.cli import options
from cnnreg.cli.models import are_many, open_registry_with
from cnnreg.cli.output import SOME_RECORDS_FAILED, print_json, printable, remark
from cnnreg.cli.remote import client_options

if TYPE_CHECKING:
    from cnnreg.client import Client
    from cnnreg.records import Record


@click.command()
@click.argument("reference", metavar="REF")
@click.argument("images", metavar="IMAGE…", nargs=-1, required=True)
@options.tta_option
@options.scales_option
@options.top_option
@options.json_option
@options.registry_option
@options.device_option
@client_options
def classify(
    reference: str,
    images: tuple[str, ...],
    tta: str | None,
    scales: tuple[int, ...],
    top: int,
    as_json: bool,
    location: str | None,
    device: str,
    client: Client | None,
) -> None:
    """Classify image files, here or through a server.

    Without --server, a catalogue network that the registry lacks is exported first.
    The protocols are center, ten-crop, adaptive, dense, multi-scale, vgg-150, vgg-fused,
    googlenet-144 and overfeat. With adaptive- before it, any from dense to googlenet-144 stops
    early on an image that is clear.
    """
    if client:
        _report(client.stream(reference, images, tta=tta, top=top, scales=scales), as_json)
        return

    from cnnreg.service.classifier import Classifier
    from cnnreg.service.inference import protocols

    if tta:
        protocols.named(tta)  # before an export, not after it
    registry = open_registry_with(location, reference)
    with Classifier(
        reference, registry=registry, tta=tta, scales=scales, device=device, for_load=are_many(images)
    ) as classifier:
        remark(f"Device: {classifier.engine.backend.description}")
        _report(classifier.classify(images, top), as_json)


def _report(records: Iterable[Record], as_json: bool) -> None:
    failed = False
    for record in records:
        (print_json if as_json else _print_record)(record)
        failed |= record.error is not None
    if failed:
        sys.exit(SOME_RECORDS_FAILED)


def _print_record(record: Record) -> None:
    if record.error is not None:
        click.echo(printable(f"{record.source}: {record.error}"))
        return
    model = f"{record.model}, UNTRAINED" if record.untrained else record.model
    views = "1 view" if record.views == 1 else f"{record.views} views"
    click.echo(f"{printable(record.source)}  ({model}, {record.tta}, {views})")
    if record.unfamiliar:
        click.echo("  UNFAMILIAR: unlike the images that this version was trained on")
    for prediction in record.top:
        click.echo(f"  {prediction.probability:6.1%}  {printable(prediction.label)}")
