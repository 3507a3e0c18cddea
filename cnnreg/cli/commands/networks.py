"""`cnnreg networks`."""

from dataclasses import asdict

import click

from cnnreg.cli.commands.export import network_options
from cnnreg.cli.options import json_option
from cnnreg.cli.output import print_json, print_table


@click.command()
@click.argument("name", required=False)
@network_options
@json_option
def networks(name: str | None, options: dict[str, str], as_json: bool) -> None:
    """List the networks, or the layers of one."""
    if name is None:
        _print_catalogue(as_json)
    else:
        _print_layers(name, options, as_json)


def _print_catalogue(as_json: bool) -> None:
    from cnnreg.converters.catalogue import CATALOGUE

    rows = []
    for entry in CATALOGUE.values():
        crop, channels = entry.preprocessing.crop, len(entry.preprocessing.mean)
        if as_json:
            facts = {"name": entry.name, "paper": entry.paper, "input": [channels, crop, crop]}
            source = entry.published[0].url if entry.published else None
            print_json(facts | {"classes": entry.classes, "parameters": entry.parameters, "weights": source})
        weights = "published" if entry.published else "none"
        rows.append(
            [entry.name, entry.paper, f"{channels}×{crop}×{crop}", f"{entry.parameters:11,}", weights]
        )
    if not as_json:
        print_table(["NAME", "PAPER", "INPUT", " PARAMETERS", "WEIGHTS"], rows)


def _print_layers(name: str, options: dict[str, str], as_json: bool) -> None:
    from cnnreg.converters.catalogue import lookup

    entry = lookup(name)
    options = entry.options(options)

    from cnnreg.converters.summary import summarize

    layers = summarize(entry, options)
    if as_json:
        for layer in layers:
            print_json(asdict(layer))
        return
    rows = [
        [
            row.name,
            row.layer,
            "×".join(map(str, row.output)),
            f"{row.parameters:11,}",
            row.receptive_field,
            row.stride,
        ]
        for row in layers
    ]
    total = ["total", "", "", f"{sum(layer.parameters for layer in layers):11,}", "", ""]
    print_table(["NAME", "LAYER", "OUTPUT", " PARAMETERS", "RECEPTIVE FIELD", "STRIDE"], [*rows, total])
