"""`cnnreg export`."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from cnnreg.cli.options import json_option, note_option, option, registry_option
from cnnreg.cli.output import print_json, printable, remark
from cnnreg.cli.preprocessing import preprocessing_options

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def network_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that shape a network; the command gets those that were given as `options`."""

    @option(
        "--shortcut",
        type=click.Choice(["A", "B", "C"], case_sensitive=False),
        help="A ResNet's shortcuts: A pads with zeros, B projects where the shape changes, C always projects."
        "  [default: B; A for CIFAR]",
    )
    @option(
        "--stride-on",
        type=click.Choice(["3x3", "1x1"], case_sensitive=False),
        help="Where a bottleneck strides: 3x3 as in torchvision, 1x1 as in the paper.  [default: 3x3]",
    )
    @wraps(command)
    def with_options(shortcut: str | None, stride_on: str | None, **others: Any) -> None:
        chosen = {"shortcut": shortcut, "stride-on": stride_on}
        command(options={name: value for name, value in chosen.items() if value}, **others)

    return with_options


@click.command()
@click.argument("network")
@option("--weights", type=_FILE, help="A .safetensors or .pth file, as a training script saved it.")
@option("--weights-key", metavar="KEY", help="Which set of weights to take, if the file holds several.")
@option(
    "--hidden",
    metavar="WIDTH[,WIDTH…]",
    help="The fully connected layers, each followed by a ReLU, that the file has before its output layer.",
)
@option("--untrained", is_flag=True, help="Take random weights, as for timing.")
@option("--name", help="The name to register under.  [default: NETWORK]")
@option("--labels", type=_FILE, help="Your classes, one a line, in the order of the outputs.")
@network_options
@preprocessing_options
@option("--mirror", metavar="URL", help="Download published weights from this folder on a web server.")
@option(
    "--weights-cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where downloads are kept.  [default: in your cache directory]",
)
@note_option
@registry_option
@json_option
def export(
    network: str,
    weights: Path | None,
    weights_key: str | None,
    hidden: str | None,
    untrained: bool,
    name: str | None,
    labels: Path | None,
    options: dict[str, str],
    mirror: str | None,
    weights_cache: Path | None,
    location: str | None,
    as_json: bool,
    note: str | None,
    activation: Any,
    **preprocessing: Any,
) -> None:
    """Convert a network to ONNX, check it and register it.

    NETWORK is one of `cnnreg networks`; its published weights are the default. Prints the new
    version's reference, or that of the version which already has these weights.
    """
    from cnnreg.converters.catalogue import HIDDEN
    from cnnreg.converters.export import export_network
    from cnnreg.converters.labels import read_labels
    from cnnreg.converters.preprocessing import PreprocessingOptions
    from cnnreg.registry import Registry

    registry = Registry(location)
    version = export_network(
        registry,
        network,
        name=name,
        weights=weights,
        untrained=untrained,
        options=options | ({HIDDEN: hidden.replace(" ", "")} if hidden else {}),
        labels=read_labels(labels) if labels else None,
        preprocessing=PreprocessingOptions(**preprocessing),
        activation=activation,
        weights_key=weights_key,
        mirror=mirror,
        cache=weights_cache,
        remark=lambda message: remark(printable(message)),
    )
    registry.annotate(version, note)
    if not version.manifest.trained:
        remark(f"{version} is untrained: its answers mean nothing, and only its number reaches it.")
    if as_json:
        print_json({"model": str(version), "network": network, "trained": version.manifest.trained})
    else:
        click.echo(version)
