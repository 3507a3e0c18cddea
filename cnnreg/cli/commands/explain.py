"""`cnnreg explain KIND`."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cnnreg.cli.models import open_registry_with
from cnnreg.cli.options import device_option, json_option, option, registry_option
from cnnreg.cli.output import print_json, printable, remark
from cnnreg.errors import listing
from cnnreg.explain.outputs import check_output, unused_name

if TYPE_CHECKING:
    from cnnreg.explain.crops import Crops
    from cnnreg.explain.explanation import Explanation
    from cnnreg.explain.inside import Subject
    from cnnreg.explain.photos import Photo
    from cnnreg.explain.windows import WindowClassifier
    from cnnreg.registry import Registry, Version

_MOST_MAPS = 64
_PATH, _POSITIVE = click.Path(path_type=Path), click.IntRange(min=1)


def _parse_maps(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int]:
    maps: dict[int, None] = {}
    for part in (text or "").replace(",", " ").split():
        ends = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if not (ends and (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1))):
            raise click.BadParameter(f"{text!r} is not a list of maps, such as 0-7,42")
        maps |= dict.fromkeys(numbers[: _MOST_MAPS + 1])
    if len(maps) > _MOST_MAPS:
        raise click.BadParameter(f"one picture holds {_MOST_MAPS} maps at most")
    return list(maps)


_reference = click.argument("references", metavar="REF", callback=lambda _, __, reference: (reference,))
_references = click.argument("references", metavar="REF…", nargs=-1, required=True)
_image, _data = click.argument("image", type=_PATH), click.argument("data", type=_PATH)
_class = option(
    "--class", "name", metavar="CLASS", help="A label, synset id or index.  [default: the top one]"
)
_layer = option("--layer", help="A layer or stage.  [default: the deepest that sees half a crop at most]")
_maps = option("--maps", metavar="N,N-N…", callback=_parse_maps, help="Which maps.  [default: the strongest]")
_limit = option("--limit", type=_POSITIVE, default=1000, help="Draw at most this many images from the data.")
_EPOCHS = {"type": _PATH, "metavar": "FOLDER", "help": "The folder that `train --keep-epochs` filled."}


@dataclass
class _Models:
    """The versions that a command names. Nothing is opened until it is needed."""

    location: str | None
    references: Sequence[str]

    @cached_property
    def registry(self) -> Registry:
        return open_registry_with(self.location, *self.references)

    @cached_property
    def versions(self) -> list[Version]:
        return [self.registry.resolve(reference) for reference in self.references]

    @contextmanager
    def classifier(self, device: str) -> Iterator[WindowClassifier]:
        from cnnreg.explain.windows import WindowClassifier
        from cnnreg.service.inference.devices import open_backend
        from cnnreg.service.inference.engine import Engine

        (version,) = self.versions
        with Engine(open_backend(device, for_load=False)) as engine:
            remark(f"Device: {engine.backend.description}")
            yield WindowClassifier(engine, version, self.registry.file)

    def subject(self, position: int = 0) -> Subject:
        version = self.versions[position]  # a wrong name needn't wait for torch
        from cnnreg.explain.inside import Subject

        return Subject.load(self.registry, version)

    def crops(self, data: Path, limit: int, position: int = 0) -> Crops:
        from cnnreg.explain.crops import sample_crops

        return sample_crops(data, self.versions[position], limit, _remark)


@click.group()
def explain() -> None:
    """Draw why a network answers as it does.

    Each kind writes one labelled picture and prints its path. `report` puts all that apply on one page.
    """


def _subcommand(name: str) -> Callable[[Callable[..., None]], None]:
    """Leaves no command among this module's names, where `cnnreg` would take it for one of its own."""
    return lambda command: explain.add_command(click.command(name)(registry_option(json_option(command))))


def _kind(name: str) -> Callable[[Callable[..., Explanation]], None]:
    """Makes a subcommand of a function from the models and its own options to an explanation."""

    def add(make: Callable[..., Explanation]) -> None:
        @_subcommand(name)
        @option("--output", "-o", type=_PATH, help="A .png, .jpg or .webp file.  [default: a new one, here]")
        @wraps(make)
        def command(
            references: Sequence[str], output: Path | None, location: str | None, as_json: bool, **own: Any
        ) -> None:
            image, models = own.get("image"), _Models(location, references)
            if output:
                check_output(output, image)
            if image:
                own["image"] = _open(image)
            explanation = make(models, **own)
            output = output or unused_name(image.stem if image else models.versions[0].name, name, ".png")
            explanation.save(output)
            _announce(output, models, as_json, explanation.caption, kind=name, **explanation.facts)

    return add


@_kind("map")
@_reference
@_image
@_class
@option("--scale", type=_POSITIVE, help="The short side to look at.  [default: by the version]")
@device_option
def _map(models: _Models, image: Photo, name: str | None, scale: int | None, device: str) -> Explanation:
    """A class's score map over the photo."""
    from cnnreg.explain.outside import explain_map

    with models.classifier(device) as classifier:
        return explain_map(classifier, image, name, scale)


@_kind("occlusion")
@_reference
@_image
@_class
@option(
    "--side", type=_POSITIVE, help="The square's side, in the network's pixels.  [default: 2/7 of a crop]"
)
@option("--step", type=_POSITIVE, help="How far it moves each time.  [default: a third of its side]")
@device_option
def _occlusion(models: _Models, image: Photo, device: str, **choices: Any) -> Explanation:
    """Probability and top class as a grey square moves."""
    from cnnreg.explain.outside import explain_occlusion

    with models.classifier(device) as classifier:
        return explain_occlusion(classifier, image, **choices)


@_kind("filters")
@_reference
def _filters(models: _Models) -> Explanation:
    """The first layer's filters."""
    from cnnreg.explain.inside import explain_filters

    return explain_filters(models.subject())


@_kind("activations")
@_reference
@_image
@_layer
@_maps
def _activations(models: _Models, image: Photo, layer: str | None, maps: list[int]) -> Explanation:
    """Any layer's feature maps."""
    from cnnreg.explain.inside import explain_activations

    return explain_activations(models.subject(), image, layer, maps)


@_kind("deconv")
@_reference
@_image
@_layer
@_maps
def _deconv(models: _Models, image: Photo, layer: str | None, maps: list[int]) -> Explanation:
    """Activations projected back to pixels, in a sequential network."""
    from cnnreg.explain.inside import explain_deconv

    return explain_deconv(models.subject(), image, layer, maps)


@_kind("top9")
@_reference
@_data
@_layer
@_maps
@_limit
def _top9(models: _Models, data: Path, layer: str | None, maps: list[int], limit: int) -> Explanation:
    """Feature maps' nine strongest patches in a folder or data set."""
    from cnnreg.explain.inside import explain_top9

    return explain_top9(models.subject(), models.crops(data, limit), layer, maps)


@_kind("evolution")
@_reference
@_data
@option("--keep-epochs", "epochs", required=True, **_EPOCHS)
@_layer
@_maps
@_limit
def _evolution(
    models: _Models, data: Path, epochs: Path, layer: str | None, maps: list[int], limit: int
) -> Explanation:
    """Feature maps' projections across the epochs of a training run."""
    from cnnreg.explain.inside import explain_evolution

    return explain_evolution(models.subject(), models.crops(data, limit), epochs, layer, maps)


@_kind("responses")
@_references
@_data
@_limit
def _responses(models: _Models, data: Path, limit: int) -> Explanation:
    """The ResNet paper's layer-response plot."""
    from cnnreg.explain.inside import explain_responses

    each = range(len(models.versions))
    return explain_responses([*map(models.subject, each)], [models.crops(data, limit, at) for at in each])


@_kind("curves")
@_references
def _curves(models: _Models) -> Explanation:
    """Training and validation error."""
    from cnnreg.explain.outside import explain_curves

    return explain_curves(models.versions)


@_subcommand("report")
@_reference
@click.argument("images", metavar="[IMAGE]…", nargs=-1, type=_PATH)
@option("--data", type=_PATH, help="Images for top9, evolution and responses.")
@option("--keep-epochs", "epochs", **_EPOCHS)
@_class
@_layer
@_limit
@option("--output", "-o", type=_PATH, help="An .html file.  [default: a new one, here]")
@device_option
def _report(
    references: Sequence[str],
    images: Sequence[Path],
    name: str | None,
    output: Path | None,
    device: str,
    location: str | None,
    as_json: bool,
    **choices: Any,
) -> None:
    """Every kind that applies, on one self-contained page."""
    from cnnreg.explain.report import ReportRequest, make_report
    from cnnreg.pages import check_destination

    if output:
        check_destination(output)
    models, request = (
        _Models(location, references),
        ReportRequest(photos=[*map(_open, images)], class_name=name, **choices),
    )
    with models.classifier(device) as classifier:
        report = make_report(models.registry, classifier, request, _remark)
    output = output or unused_name(classifier.version.name, "report", ".html")
    report.write(output)
    kinds = list(dict.fromkeys(explanation.kind for explanation in report.explanations))
    summary = f"Shown: {listing(kinds)}. Left out: {listing(report.left_out)}."
    _announce(output, models, as_json, summary, kind="report", shown=kinds, left_out=report.left_out)


def _open(image: Path) -> Photo:
    from cnnreg.explain.photos import Photo

    return Photo.open(image)


def _announce(output: Path, models: _Models, as_json: bool, summary: str, **facts: Any) -> None:
    path = click.format_filename(output)
    if as_json:
        print_json({"output": path, "models": list(map(str, models.versions)), **facts})
    else:
        _remark(summary)
        click.echo(printable(path))


def _remark(message: str) -> None:
    remark(printable(message))
