"""`cnnreg import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cnnreg.cli.options import json_option, note_option, option, registry_option
from cnnreg.cli.output import print_json, printable, remark
from cnnreg.cli.preprocessing import choice, preprocessing_options
from cnnreg.errors import UsageError

if TYPE_CHECKING:
    from cnnreg.registry import Version


@click.command("import")
@click.argument("source", metavar="hf://OWNER/MODEL|FOLDER|FILE.onnx")
@option("--name", help="The name to register under.  [default: a repository's or pulled folder's own]")
@option("--labels", metavar="FILE|imagenet|numbers", help="The classes, in the order of the scores.")
@preprocessing_options
@option("--layout", type=choice("nchw", "nhwc"), help="The input's axes, if its shape doesn't show them.")
@option(
    "--scores", type=choice("logits", "probabilities"), help="What the graph gives, if a trial can't tell."
)
@option("--output-tensor", "output", metavar="NAME", help="Which output has the scores, if several might.")
@option("--licence", help="The weights' licence, for the record.")
@note_option
@registry_option
@json_option
def import_(
    source: str,
    name: str | None,
    labels: str | None,
    licence: str | None,
    location: str | None,
    as_json: bool,
    note: str | None,
    **conventions: Any,
) -> None:
    """Register a timm or Transformers model, an ONNX classifier, or a folder that `pull` wrote.

    A hub model or a folder needs no options. For an ONNX file, the command asks for whatever the graph
    doesn't show. Prints the version's reference.
    """
    from cnnreg.converters import importing
    from cnnreg.converters.configs import read_config
    from cnnreg.converters.importing.loading import load_graph
    from cnnreg.converters.importing.repositories import SCHEME
    from cnnreg.registry import Registry

    path, on_hub, given = Path(source), source.startswith(SCHEME), importing.Conventions(**conventions)
    if not on_hub and not path.exists():
        raise UsageError(f"there is no file or folder {source!r}; a hub model is {SCHEME}OWNER/MODEL")
    registry = Registry(location)
    if on_hub or (path.is_dir() and read_config(path)):
        version = importing.import_repository(
            registry, source if on_hub else path, name, _labels(labels), given, licence, _remark
        )
    elif path.is_dir():
        origins = map(click.get_current_context().get_parameter_source, [*conventions, "labels", "licence"])
        if ParameterSource.COMMANDLINE in origins and (path / "manifest.json").exists():
            raise UsageError("a pulled folder's manifest settles everything but --name: leave the rest out")
        version = importing.import_folder(registry, path, name)
    elif name is None:
        load_graph(path)  # a file that is no graph needs another command, not a name
        raise UsageError("give the model a name with --name")
    else:
        version = importing.import_graph(registry, path, name, _labels(labels), given, licence)
    registry.annotate(version, note)
    _describe(version)
    if as_json:
        print_json(
            {"model": str(version), "network": version.manifest.network, "trained": version.manifest.trained}
        )
    else:
        click.echo(version)


def _labels(given: str | None) -> tuple[str, ...] | None:
    from cnnreg.converters.labels import imagenet_labels, read_labels

    if given is None:
        return None
    if given in ("imagenet", "numbers"):
        return imagenet_labels() if given == "imagenet" else ()
    return read_labels(Path(given).expanduser())


def _remark(message: str) -> None:
    remark(printable(message))


def _describe(version: Version) -> None:
    from cnnreg.converters.preprocessing import as_options

    manifest = version.manifest
    if not manifest.labels:
        remark(f"{version} is a backbone: it gives features, and `cnnreg train --freeze` teaches it classes.")
    else:
        kind = "independent labels" if manifest.activation == "sigmoid" else "classes"
        maps = ", and runs on whole images too" if manifest.score_grid else ""
        remark(f"{version} scores {len(manifest.labels)} {kind}{maps}.")
    remark(f"Its preprocessing, for RGB levels from 0 to 1: {as_options(manifest.preprocessing)}")
    if not manifest.details.get("import", {}).get("batched", True):
        remark("It runs image by image: an export with a dynamic batch axis would be faster.")
