"""`cnnreg import`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cnnreg.cli.options import json_option, option, registry_option
from cnnreg.cli.output import print_json, remark
from cnnreg.errors import UsageError

if TYPE_CHECKING:
    from cnnreg.registry import Version


def _numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    try:
        return tuple(map(float, text.strip("[]() ").replace(",", " ").split())) if text else None
    except ValueError:
        raise click.BadParameter(f"{text!r} is not a list of numbers, such as 0.485,0.456,0.406") from None


def _choice(*choices: object) -> click.Choice[object]:
    return click.Choice(choices, case_sensitive=False)


@click.command("import")
@click.argument("source", metavar="FILE.onnx|FOLDER", type=click.Path(exists=True, path_type=Path))
@option("--name", help="The name to register under.  [default: a pulled folder's own]")
@option(
    "--labels", metavar="FILE|imagenet|numbers", help="The classes, one a line, in the order of the scores."
)
@option("--preset", type=_choice("torchvision", "caffe", "inception"), help="Usual values for the next four.")
@option("--channels", type=_choice("rgb", "bgr"), help="The order of the model's colour channels.")
@option("--range", type=_choice(1, 255), help="The level of white, before --mean and --std.")
@option(
    "--mean", metavar="M[,M,M]", callback=_numbers, help="Subtracted from the levels, in the model's order."
)
@option("--std", metavar="S[,S,S]", callback=_numbers, help="What they are then divided by.")
@option("--layout", type=_choice("nchw", "nhwc"), help="The input's axes, if its shape doesn't show them.")
@option("--crop", type=click.IntRange(min=1), help="The input's side, if its shape doesn't show it.")
@option(
    "--resize",
    type=click.IntRange(min=1),
    help="The short side to cut crops from.  [default: 256/224 of a crop of 128 or more, else the crop]",
)
@option(
    "--scores", type=_choice("logits", "probabilities"), help="What the model gives, if a trial can't tell."
)
@option("--output-tensor", "output", metavar="NAME", help="Which output has the scores, if several might.")
@option("--licence", help="The weights' licence, for the record.")
@registry_option
@json_option
def import_(
    source: Path,
    name: str | None,
    labels: str | None,
    licence: str | None,
    location: str | None,
    as_json: bool,
    **conventions: Any,
) -> None:
    """Register an ONNX classifier, or a folder that `pull` wrote.

    Asks for whatever the graph doesn't show, and prints the version's reference. A folder needs no options.
    """
    from cnnreg.converters.importing import Conventions, import_folder, import_graph
    from cnnreg.registry import Registry

    if source.is_dir():
        origins = map(click.get_current_context().get_parameter_source, [*conventions, "labels", "licence"])
        if ParameterSource.COMMANDLINE in origins:
            raise UsageError("a pulled folder's manifest settles everything but --name: leave the rest out")
        version = import_folder(Registry(location), source, name)
    elif name is None:
        raise UsageError("give the model a name with --name")
    else:
        version = import_graph(
            Registry(location), source, name, _labels(labels), Conventions(**conventions), licence
        )
        _describe(version)
    if as_json:
        print_json(
            {"model": str(version), "network": version.manifest.network, "trained": version.manifest.trained}
        )
    else:
        click.echo(version)


def _labels(choice: str | None) -> tuple[str, ...] | None:
    from cnnreg.converters.labels import imagenet_labels, read_labels

    if choice is None:
        return None
    if choice in ("imagenet", "numbers"):
        return imagenet_labels() if choice == "imagenet" else ()
    return read_labels(Path(choice).expanduser())


def _describe(version: Version) -> None:
    found, sizes = version.manifest.details["import"], version.manifest.preprocessing
    remark(
        f"{version} takes {found['channels']} {found['layout']} crops of {sizes.crop} from a short side "
        f"of {sizes.resize}, and gives {found['scores']} for {len(version.manifest.labels)} classes."
    )
    if not found["batched"]:
        remark("It runs image by image: an export with a dynamic batch axis would be faster.")
