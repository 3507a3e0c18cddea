"""What the user asks for, and all that can be settled or refused before an image is read."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from cnnreg.converters.catalogue import CATALOGUE, Entry, lookup
from cnnreg.converters.export import export_network
from cnnreg.converters.training import recipes
from cnnreg.converters.training.heads import has_features
from cnnreg.converters.training.recipes import Recipe
from cnnreg.datasets import Dataset, Sample, class_names, data_name, match_classes, open_dataset
from cnnreg.datasets.samples import Remark
from cnnreg.errors import ConflictError, InputError, NotFoundError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import WEIGHTS, Manifest, Preprocessing
from cnnreg.registry.references import check_name

Mode = Literal["scratch", "grow", "fine-tune", "freeze"]

_GROWN_FROM_VGG_A = ("vgg13", "vgg16c", "vgg16", "vgg19")
_FROM_SCRATCH_ONLY = ("init", "init_scale", "init_bias", "input", "levels")


@dataclass(frozen=True, kw_only=True)
class TrainingRequest:
    network: str | None = None  # by default, the parent's
    data: Path
    name: str | None = None  # by default, the network's if that is given, and else the data's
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
    network: str
    has_torch: bool  # if not, only the parent's graph is at hand
    options: dict[str, str]
    mode: Mode
    parent: Version | None
    recipe: Recipe
    dataset: Dataset
    labels: tuple[str, ...]
    synsets: tuple[str, ...]

    @property
    def preprocessing(self) -> Preprocessing:
        return self._source.preprocessing

    @property
    def scales(self) -> tuple[int, ...]:
        return self._source.scales

    @property
    def _source(self) -> Manifest | Entry:
        return self.parent.manifest if self.parent else lookup(self.network)

    def classes(self, samples: Sequence[Sample]) -> list[int]:
        return match_classes(samples, self.labels, self.synsets)


def make_plan(registry: Registry, job: TrainingRequest, remark: Remark) -> Plan:
    if not job.parent:
        if job.network is None:
            raise UsageError("name a NETWORK to train from scratch, or a version to start --from")
        lookup(job.network)
    dataset, name = open_dataset(job.data, remark), job.name or job.network or _name_of(job.data)
    labels, synsets = _labels(registry, name, dataset.train, job.data)
    try:
        registry.check_labels(name, labels)
    except ConflictError:
        raise ConflictError(f"{name} holds other labels than {job.data}; give another --name") from None
    parent = _parent(registry, job.parent, job.network) if job.parent else None
    mode = _mode(registry, job, parent)
    network = job.network or (parent.manifest.network if parent else "")
    plan = Plan(
        name=name,
        network=network,
        has_torch=parent is None or _has_torch(parent),
        options=_options(job, network, parent if mode != "grow" else None),
        mode=mode,
        parent=parent,
        recipe=_recipe(job, network, mode, len(dataset.train)),
        dataset=dataset,
        labels=labels,
        synsets=synsets,
    )
    _check_recipe(plan)
    return plan


def _name_of(data: Path) -> str:
    name = data_name(data).partition("/")[0].partition(".")[0]
    try:
        check_name(name)
    except UsageError as error:
        raise UsageError(f"give --name, since {error}") from None
    return name


def _parent(registry: Registry, reference: str, network: str | None) -> Version:
    """`--from resnet18` exports the published weights if the registry has nothing of that name."""
    entry = CATALOGUE.get(reference)
    if entry and entry.published and network in (None, reference) and not registry.versions(reference):
        return export_network(registry, reference)
    return registry.resolve(reference)


def _has_torch(version: Version) -> bool:
    return WEIGHTS in version.manifest.files and version.manifest.network in CATALOGUE


def _mode(registry: Registry, job: TrainingRequest, parent: Version | None) -> Mode:
    if parent is None:
        if job.freeze:
            raise UsageError(f"--freeze needs trained layers to keep; add --from {job.network}")
        return "scratch"
    network = parent.manifest.network
    if not _has_torch(parent) and not has_features(registry, parent):
        raise ConflictError(
            f"{parent} has neither torch weights nor features to train on; use another version"
        )
    if not _has_torch(parent) and not job.freeze:
        raise ConflictError(
            f"{parent} has no torch weights to fine-tune; add --freeze to train on its features"
        )
    if network == "vgg11" and job.network in _GROWN_FROM_VGG_A and not job.freeze:
        return "grow"
    if job.network not in (None, network):
        raise UsageError(f"{parent} is a {network}, not a {job.network}; leave NETWORK out")
    if job.freeze and job.keep_epochs:
        raise UsageError("--freeze leaves every filter as it is, so --keep-epochs has nothing to keep")
    if job.freeze and job.resume:
        raise UsageError("--freeze keeps no checkpoints, so it has none to --resume")
    return "freeze" if job.freeze else "fine-tune"


def _options(job: TrainingRequest, network: str, parent: Version | None) -> dict[str, str]:
    if parent is None:
        return lookup(network).options(job.options)
    options = parent.manifest.network_options
    if any(options.get(option) != value for option, value in job.options.items()):
        raise UsageError(f"{parent} was built with {options}; fine-tuning can't change that")
    return options


def _recipe(job: TrainingRequest, network: str, mode: Mode, images: int) -> Recipe:
    if mode in ("scratch", "grow"):
        return recipes.from_scratch(lookup(network)).overridden(job.overrides)
    usual = recipes.frozen(images) if mode == "freeze" else recipes.fine_tuning(lookup(network))
    recipe = usual.overridden(job.overrides)
    if any(getattr(recipe, field) != getattr(usual, field) for field in _FROM_SCRATCH_ONLY):
        raise UsageError(
            f"{job.parent} brings its own weights and preprocessing; leave init, input and levels unset"
        )
    return recipe


def _check_recipe(plan: Plan) -> None:
    recipe, network, crop = plan.recipe, plan.network, plan.preprocessing.crop
    if recipe.sides and not crop <= recipe.sides[0] <= recipe.sides[1] <= 8 * crop:
        raise UsageError(f"sides must be a range within {crop},{8 * crop} for {network}")
    if recipe.input == "whitened" and lookup(network).data_set == "imagenet":
        raise UsageError(f"whitening is for images of about 32 pixels, and {network} takes {crop}")
    augments = recipe.shift or recipe.mirror or recipe.colour_noise or recipe.distortion
    if plan.mode == "freeze" and (augments or recipe.crops != "centre"):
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
