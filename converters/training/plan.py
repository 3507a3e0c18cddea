"""What the user asks for, and all that can be settled or refused before an image is read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cnnreg.converters.catalogue import Entry, lookup
from cnnreg.converters.export import export_network
from cnnreg.converters.training import recipes
from cnnreg.converters.training.recipes import Recipe
from cnnreg.datasets import Dataset, Sample, class_names, match_classes, open_dataset
from cnnreg.errors import ConflictError, InputError, NotFoundError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import WEIGHTS, Preprocessing

Mode = Literal["scratch", "grow", "fine-tune", "freeze"]

_GROWN_FROM_VGG_A = ("vgg13", "vgg16c", "vgg16", "vgg19")
_FROM_SCRATCH_ONLY = ("init", "init_scale", "init_bias", "input", "levels")


@dataclass(frozen=True, kw_only=True)
class Job:
    network: str
    data: Path
    name: str | None = None  # by default, the network's
    options: Mapping[str, str] = field(default_factory=dict)
    parent: str | None = None  # a reference to start from
    freeze: bool = False
    overrides: Mapping[str, object] = field(default_factory=dict)  # of the recipe's fields
    seed: int = 0
    device: str = "auto"
    checkpoints: Path | None = None  # by default, in the user's cache directory
    keep_epochs: Path | None = None
    resume: Path | None = None  # the checkpoint of a run that diverged


@dataclass(frozen=True, kw_only=True)
class Plan:
    name: str
    entry: Entry
    options: dict[str, str]
    mode: Mode
    parent: Version | None
    recipe: Recipe
    dataset: Dataset
    labels: tuple[str, ...]
    synsets: tuple[str, ...]

    @property
    def preprocessing(self) -> Preprocessing:
        return (self.parent.manifest if self.parent else self.entry).preprocessing

    def classes(self, samples: Sequence[Sample]) -> list[int]:
        return match_classes(samples, self.labels, self.synsets)


def make_plan(registry: Registry, job: Job) -> Plan:
    entry, name = lookup(job.network), job.name or job.network
    dataset = open_dataset(job.data)
    parent = _parent(registry, job.parent, entry) if job.parent else None
    mode = _mode(job, parent)
    options = entry.options(job.options)
    if parent and mode != "grow":
        options = parent.manifest.network_options
        if any(options.get(option) != value for option, value in job.options.items()):
            raise UsageError(f"{parent} was built with {options}; fine-tuning can't change that")
    transfer = {"freeze": recipes.FROZEN, "fine-tune": recipes.fine_tuning(entry)}.get(mode)
    recipe = (transfer or recipes.from_scratch(entry)).overridden(job.overrides)
    if transfer and any(getattr(recipe, field) != getattr(transfer, field) for field in _FROM_SCRATCH_ONLY):
        raise UsageError(
            f"{parent} brings its own weights and preprocessing; leave init, input and levels unset"
        )
    _check_recipe(recipe, entry, mode)

    labels, synsets = _labels(registry, name, dataset.train, job.data)
    try:
        registry.check_labels(name, labels)
    except ConflictError:
        raise ConflictError(f"{name} holds other labels than {job.data}; give another --name") from None
    return Plan(
        name=name,
        entry=entry,
        options=options,
        mode=mode,
        parent=parent,
        recipe=recipe,
        dataset=dataset,
        labels=labels,
        synsets=synsets,
    )


def _parent(registry: Registry, reference: str, entry: Entry) -> Version:
    """`--from resnet18` exports the published weights if the registry has nothing of that name."""
    if reference == entry.name and entry.published and not registry.versions(reference):
        return export_network(registry, reference)
    return registry.resolve(reference)


def _mode(job: Job, parent: Version | None) -> Mode:
    if parent is None:
        if job.freeze:
            raise UsageError(f"--freeze needs trained layers to keep; add --from {job.network}")
        return "scratch"
    network = parent.manifest.network
    if WEIGHTS not in parent.manifest.files:
        raise ConflictError(f"{parent} has no torch weights; start from an exported or trained version")
    if network == "vgg11" and job.network in _GROWN_FROM_VGG_A and not job.freeze:
        return "grow"
    if network != job.network:
        raise UsageError(f"{parent} is a {network}, not a {job.network}; use `cnnreg train {network}`")
    if job.freeze and job.keep_epochs:
        raise UsageError("--freeze leaves every filter as it is, so --keep-epochs has nothing to keep")
    if job.freeze and job.resume:
        raise UsageError("--freeze keeps no checkpoints, so it has none to --resume")
    return "freeze" if job.freeze else "fine-tune"


def _check_recipe(recipe: Recipe, entry: Entry, mode: Mode) -> None:
    crop = entry.preprocessing.crop
    if recipe.sides and not crop <= recipe.sides[0] <= recipe.sides[1] <= 8 * crop:
        raise UsageError(f"sides must be a range within {crop},{8 * crop} for {entry.name}")
    if recipe.input == "whitened" and entry.data_set == "imagenet":
        raise UsageError(f"whitening is for images of about 32 pixels, and {entry.name} takes {crop}")
    augments = recipe.shift or recipe.mirror or recipe.colour_noise or recipe.distortion
    if mode == "freeze" and (augments or recipe.crops != "centre"):
        raise UsageError("--freeze sees each image's centre once, so it can't augment; fine-tune without it")


def _labels(
    registry: Registry, name: str, samples: Sequence[Sample], data: Path
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The data's classes; in the name's own order and spelling, if it has these very classes already."""
    labels = class_names(samples)
    if len(labels) < 2:
        raise InputError(f"training needs two classes or more, and {data} has {len(labels)} to train on")
    with suppress(NotFoundError, InputError):
        manifest = registry.resolve(name).manifest
        # Numbers alone prove nothing: MNIST's ten classes are not CIFAR's.
        by_name = not all(map(str.isdigit, labels)) or manifest.synsets
        matched = set(match_classes(samples, manifest.labels, manifest.synsets))
        if by_name and len(matched) == len(labels) == len(manifest.labels):
            return manifest.labels, manifest.synsets
    return labels, ()
