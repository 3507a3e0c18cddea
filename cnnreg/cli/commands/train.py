"""`cnnreg train`."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import click
from click.core import ParameterSource

from cnnreg.cli.boxes import refuse_with_boxes, train_boxes
from cnnreg.cli.commands.export import network_options
from cnnreg.cli.figures import print_training
from cnnreg.cli.options import device_option, json_option, note_option, option, registry_option, scales_option
from cnnreg.cli.output import print_json, printable, remark

_FOLDER = click.Path(file_okay=False, path_type=Path)


def _parse_settings(
    _context: click.Context, _option: click.Parameter, texts: tuple[str, ...]
) -> dict[str, str]:
    for text in texts:
        if "=" not in text:
            raise click.BadParameter(f"{text!r} is not FIELD=VALUE, such as mirror=false")
    return {field.strip(): value.strip() for field, _, value in (text.partition("=") for text in texts)}


@click.command()
@click.argument("arguments", metavar="[NETWORK] DATA", nargs=-1)
@option(
    "--from", "parent", metavar="REF", help="Fine-tune this version, or grow a deeper VGG from this vgg11."
)
@option(
    "--freeze",
    is_flag=True,
    help="With --from: train only a new softmax. It is far quicker, and suits any version with features.",
)
@option(
    "--boxes",
    type=click.Path(path_type=Path),
    metavar="FILE.csv",
    help="In place of NETWORK and DATA: add a box regressor to --from, for `locate`.",
)
@option("--detect", is_flag=True, help="With --boxes: learn classes too, and find several objects or none.")
@scales_option
@option("--name", help="The name to register under.  [default: NETWORK, or else DATA's name]")
@option("--epochs", type=click.IntRange(min=1), help="The recipe's schedule is scaled to fit.")
@option("--batch-size", type=click.IntRange(min=1), help="A smaller batch lowers the rate in proportion.")
@option("--rate", type=click.FloatRange(min=0, min_open=True), help="The learning rate at its highest.")
@option(
    "--set",
    "settings",
    multiple=True,
    metavar="FIELD=VALUE",
    callback=_parse_settings,
    help="Change any field of the recipe, such as mirror=false.",
)
@option(
    "--seed", type=click.IntRange(0, 2**32), default=0, help="Of initial weights, order and augmentation."
)
@network_options
@option(
    "--checkpoints",
    type=_FOLDER,
    help="Where the state to resume from lies.  [default: your cache directory]",
)
@option(
    "--resume",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="CHECKPOINT",
    help="Carry on a run whose loss became NaN, at another --rate.",
)
@option("--keep-epochs", type=_FOLDER, help="Keep the weights of every epoch in this folder.")
@note_option
@device_option
@registry_option
@json_option
def train(
    arguments: tuple[str, ...],
    parent: str | None,
    freeze: bool,
    boxes: Path | None,
    detect: bool,
    scales: tuple[int, ...],
    name: str | None,
    epochs: int | None,
    batch_size: int | None,
    rate: float | None,
    settings: dict[str, str],
    seed: int,
    options: dict[str, str],
    checkpoints: Path | None,
    resume: Path | None,
    keep_epochs: Path | None,
    note: str | None,
    device: str,
    location: str | None,
    as_json: bool,
) -> None:
    """Train a network by its paper's recipe, or fine-tune one; then export and register it.

    DATA is a folder of class folders, a CSV of file and class, or another usual layout. With --from,
    NETWORK can be left out. Prints the new version's reference, and its figures by class. After a kill,
    the same command resumes from the last whole epoch.

    \b
    cnnreg train photos/ --from resnet18 --freeze --name birds
    cnnreg train lenet5 digits/
    cnnreg train --boxes boxes.csv --from resnet50
    """
    # Read as torch loads. OpenMP's usual 300,000 spins take the core from the thread that is waited for
    # when the machine is busy; none at all would slow an idle one.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    if len(arguments) > 2:
        raise click.UsageError(f"give NETWORK and DATA at most, not {len(arguments)} arguments")
    if boxes:
        unused: dict[str, object] = {
            "DATA": arguments[1:],
            "--batch-size": batch_size,
            "--rate": rate,
            "--set": settings,
        }
        unused |= {"--keep-epochs": keep_epochs, "--resume": resume}
        refuse_with_boxes(unused | {f"--{key}": True for key in options})
        chosen = {"detect": detect, "name": name, "scales": scales, "epochs": epochs, "seed": seed}
        network = arguments[0] if arguments else None
        train_boxes(network, parent, note, location, as_json, boxes=boxes, device=device, **chosen)
        return
    if detect:
        raise click.UsageError("--detect needs --boxes FILE.csv")
    if scales and click.get_current_context().get_parameter_source("scales") is ParameterSource.COMMANDLINE:
        raise click.UsageError("--scales needs --boxes FILE.csv")
    if len(arguments) < (1 if parent else 2):
        raise click.UsageError(
            "give NETWORK and DATA, or DATA and --from REF, or --boxes FILE.csv --from REF"
        )

    from cnnreg.converters.training.plan import TrainingRequest
    from cnnreg.converters.training.run import train
    from cnnreg.registry import Registry

    shorthands = {"epochs": epochs, "batch_size": batch_size, "rate": rate}
    job = TrainingRequest(
        network=arguments[0] if len(arguments) == 2 else None,
        data=Path(arguments[-1]),
        name=name,
        options=options,
        parent=parent,
        freeze=freeze,
        overrides=settings | {field: value for field, value in shorthands.items() if value},
        seed=seed,
        device=device,
        checkpoints=checkpoints,
        keep_epochs=keep_epochs,
        resume=resume,
    )
    registry = Registry(location)
    version = train(registry, job, lambda message: remark(printable(message)))
    if version is None:
        return
    registry.annotate(version, note)
    record = version.manifest.details["training"]
    with redirect_stdout(sys.stderr):  # standard output has the reference alone, for scripts
        print_training(record, version.manifest.labels)
    if as_json:
        print_json({"model": str(version), "network": version.manifest.network, **record})
    else:
        click.echo(version)
