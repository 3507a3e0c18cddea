"""`status`: what a server is doing."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import sqrt
from typing import TYPE_CHECKING

import click

from cnnreg.addresses import DEFAULT_ADDRESS
from cnnreg.cli.options import json_option
from cnnreg.cli.output import print_json, print_table, printable, remark
from cnnreg.cli.remote import client_options
from cnnreg.errors import UsageError

if TYPE_CHECKING:
    from cnnreg.client import Client
    from cnnreg.records import DeviceStatus, Traffic

# Of many classes, a table has the commonest, and then those on which the versions differ most.
COMMONEST_CLASSES, SHOWN_CLASSES = 5, 12
SHOWN_CHANGES = 5


@click.command()
@json_option
@client_options
def status(as_json: bool, client: Client | None) -> None:
    """Show what a server has loaded, how busy it is, and what each version has answered."""
    if client is None:
        raise UsageError(f"say which server to ask, as in --server {DEFAULT_ADDRESS}")
    found = client.status()
    if as_json:
        print_json(found)
        return
    _print_devices(found.devices)
    if found.restarting_devices:
        remark(f"Devices that are restarting, and left out: {found.restarting_devices}")
    for _, versions in groupby(found.traffic, lambda each: each.model.partition(":")[0]):
        click.echo()
        _print_traffic(list(versions))


def _print_devices(devices: Sequence[DeviceStatus]) -> None:
    loads = (
        (
            each.description,
            f"{each.busy:.0%}",
            f"{each.views_per_second:,.1f}",
            f"{each.queued_images:,}",
            f"{each.memory / 1e6:,.0f} of {each.memory_limit / 1e6:,.0f}",
        )
        for each in devices
    )
    print_table(("DEVICE", "BUSY", "VIEWS/S", "QUEUED IMAGES", "GRAPHS, MB"), loads)
    models = [
        (
            each.reference,
            each.model,
            each.role,
            f"{each.share:g}%",
            "spare CPU" if each.role == "shadow" else device.device,
            ", ".join(each.methods),
        )
        for device in devices
        for each in device.models
    ]
    if models:
        click.echo()
        print_table(("REFERENCE", "VERSION", "ROLE", "SHARE", "ON", "READY FOR"), models)


def _print_traffic(versions: Sequence[Traffic]) -> None:
    """One name's versions, side by side."""

    def row(title: str, parts: Sequence[float | None]) -> tuple[str, ...]:
        pairs = zip(parts, versions, strict=True)
        return title, *(
            "-" if part is None or not each.images else f"{part / each.images:.1%}" for part, each in pairs
        )

    rows = [
        ("images", *(f"{each.images:,}" for each in versions)),
        row("mean confidence", [each.confidence * each.images for each in versions]),
    ]
    optional = {
        "unfamiliar": [each.unfamiliar for each in versions],
        "disagreement": [each.shadow.disagreements if each.shadow else None for each in versions],
    }
    rows += [row(title, parts) for title, parts in optional.items() if set(parts) != {None}]
    rows += [row(f"  {label}", parts) for label, parts in _telling_classes(versions)]
    print_table(("", *(f"{each.model} {each.role}" for each in versions)), rows)
    for line in (line for each in versions for line in _shadow_lines(each)):
        click.echo(printable(line))


def _telling_classes(versions: Sequence[Traffic]) -> list[tuple[str, list[int]]]:
    """The labels worth a row, the commonest first, each with its images in every version."""
    labels = {each.index: each.label for version in versions for each in version.classes}
    images = [{each.index: each.images for each in version.classes} for version in versions]
    shares = {
        index: [
            counts.get(index, 0) / each.images
            for counts, each in zip(images, versions, strict=True)
            if each.images
        ]
        or [0]
        for index in labels
    }
    ranked = sorted(labels, key=lambda index: -sum(shares[index]))
    # By square roots, a rare class that a version has lost counts for more than a common one's wobble.
    differing = sorted(
        ranked[COMMONEST_CLASSES:], key=lambda at: sqrt(min(shares[at])) - sqrt(max(shares[at]))
    )
    shown = {*ranked[:COMMONEST_CLASSES], *differing[: SHOWN_CLASSES - COMMONEST_CLASSES]}
    return [(labels[at], [counts.get(at, 0) for counts in images]) for at in ranked if at in shown]


def _shadow_lines(traffic: Traffic) -> Iterator[str]:
    if not (shadow := traffic.shadow):
        return
    changes = ", ".join(
        f"{each.answered} → {each.shadow} ({each.images:,})" for each in shadow.changes[:SHOWN_CHANGES]
    )
    yield (
        f"{traffic.model} differs from {shadow.against} "
        f"on {shadow.disagreements:,} of {traffic.images:,} images"
        + (f", most often {changes}." if changes else ".")
    )
    if shadow.dropped:
        yield f"Images dropped for lack of spare time: {shadow.dropped:,}."
    if shadow.failed:
        yield f"Images that it failed on: {shadow.failed:,}; the last because {shadow.error}."
