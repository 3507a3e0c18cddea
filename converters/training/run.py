"""A whole run: read the data, train, export and register."""

import copy
import hashlib
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import platformdirs
import torch
from torch import nn

from cnnreg.converters.convert import load_network, register_network
from cnnreg.converters.networks import Network, build
from cnnreg.converters.scratch import scratch_folder
from cnnreg.converters.training import weights
from cnnreg.converters.training.assessment import Assessment, assess_network, assess_output, assign_folds
from cnnreg.converters.training.calibration import apply_temperature
from cnnreg.converters.training.checkpoints import Checkpoints, Identity, open_checkpoints
from cnnreg.converters.training.examples import Examples, Positions, survey
from cnnreg.converters.training.features import network_features, version_features
from cnnreg.converters.training.feeds import centre_views, random_views
from cnnreg.converters.training.frozen import fit_output
from cnnreg.converters.training.heads import register_head
from cnnreg.converters.training.loop import Trainer
from cnnreg.converters.training.plan import Plan, TrainingRequest, make_plan
from cnnreg.converters.training.recipes import Recipe, frozen
from cnnreg.converters.training.statistics import fit_preprocessing
from cnnreg.converters.training.unfamiliarity import add_output, empty_images
from cnnreg.converters.training.world import World, join
from cnnreg.datasets import Sample, data_name, split
from cnnreg.datasets.samples import Remark
from cnnreg.datasets.seen import SEEN, save_seen, seen_by
from cnnreg.errors import ConflictError, InputError, NotFoundError, OverloadedError, listing
from cnnreg.registry import Registry, Version
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import Manifest, Origin

REVISION = 2  # raise it when the same run would give another version
_AMPLE_HOLDOUT = 1000  # images; with fewer, the 95% interval can reach 3 points either way


class _Trained(NamedTuple):
    model: Network | nn.Linear  # the latter goes on the parent's graph
    trainer: Trainer
    assessment: Assessment


def train(registry: Registry, job: TrainingRequest, remark: Remark = lambda _: None) -> Version | None:
    """The new version, or the one that this very run made before. None in torchrun's other processes."""
    with join(job.device) as world:
        remark = remark if world.leads else lambda _: None
        plan = make_plan(registry, job, remark)
        if world.leads:
            if job.resume and not job.resume.is_file():
                raise NotFoundError(f"there is no checkpoint {job.resume}")
            registry.check_writable()
        try:
            return _Run(registry, job, plan, world, remark).finish()
        except torch.OutOfMemoryError:
            advice = f"--set chunk={max(1, plan.recipe.chunk // 2)}"
            raise OverloadedError(f"{world.device} ran out of memory; try {advice}") from None


class _Run:
    def __init__(
        self, registry: Registry, job: TrainingRequest, plan: Plan, world: World, remark: Remark
    ) -> None:
        self.registry, self.job, self.plan, self.world, self.remark = registry, job, plan, world, remark
        self.skipped = 0
        self.parents_images = seen_by(registry, plan.parent) if plan.parent else set()
        self.training, self.validation, self.seen = self._read_data()
        inherited = world.from_leader([measure_file(job.resume)] if job.resume and world.leads else [])
        self.fingerprint = self._fingerprint(plan.recipe, *inherited)
        if self.fingerprint != world.from_leader(self.fingerprint):
            raise ConflictError("torchrun's processes differ in data or options; give all machines the same")

    def finish(self) -> Version | None:
        job, plan, leads = self.job, self.plan, self.world.leads
        looks = leads and not job.keep_epochs
        existing = self.registry.find(plan.name, self._version_fingerprint) if looks else None
        if self.world.from_leader(existing is not None):
            self.remark(f"{existing} came from this data, recipe and seed; for another run, change --seed")
            return existing
        self.remark(
            f"Training on {len(self.training)} images of {len(plan.labels)} classes, "
            f"with {len(self.validation)} held out, on {self.world.device}"
        )
        folder = job.checkpoints or platformdirs.user_cache_path("cnnreg") / "training"
        any_steps = msgspec.structs.replace(plan.recipe, rate=1.0, warm_up=0.0, max_gradient=None)
        identity = Identity(self.fingerprint, lineage=self._fingerprint(any_steps))
        opened = open_checkpoints(folder, plan.name, identity, job.keep_epochs, job.resume)
        with opened if leads else nullcontext() as checkpoints:
            trained = self._fit_output() if plan.mode == "freeze" else self._fit_network(checkpoints)
            if trained is None or checkpoints is None:
                return None
            self.remark(f"Keeping epoch {trained.trainer.kept.epoch}")
            version = self._register(trained)
            checkpoints.discard()
            return version

    @property
    def _version_fingerprint(self) -> str:
        return hashlib.sha256(f"{REVISION} {self.fingerprint}".encode()).hexdigest()

    def _read_data(self) -> tuple[Examples, Examples, set[int]]:
        plan = self.plan
        held_out = plan.dataset.val or plan.dataset.test
        plan.classes(held_out)  # refuse unknown classes before the long read
        if others := len(plan.dataset.no_class):
            self.remark(f"Leaving out {others} images of no class, which are for `cnnreg evaluate`")
        training = self._survey(plan.dataset.train)
        if empty := sorted(set(range(len(plan.labels))) - set(training.classes.tolist())):
            raise InputError(f"no image of {listing(repr(plan.labels[at]) for at in empty)} can be read")
        if held_out:
            validation = self._survey(held_out)
        else:
            parts = split(training.digests.tolist(), training.classes.tolist(), plan.recipe.hold_out)
            training, validation = map(training.take, parts)

        seen = set(training.digests.tolist()) | self.parents_images
        unseen = [at for at, digest in enumerate(validation.digests.tolist()) if digest not in seen]
        if repeats := len(validation) - len(unseen):
            self.remark(f"Leaving out {repeats} held-out images that are copies of ones trained on")
        if not unseen:
            raise InputError("no image is left to measure accuracy on; add some that differ from the others")
        return training, validation.take(unseen), seen

    def _survey(self, samples: list[Sample]) -> Examples:
        plan = self.plan
        examples, failures = survey(samples, plan.classes(samples), plan.preprocessing, not self.world.leads)
        for failure in failures:
            self.remark(f"Skipping {failure}")
        self.skipped += len(failures)
        return examples

    def _empty_images(self) -> Examples:
        samples = empty_images()
        return survey(samples, [0] * len(samples), self.plan.preprocessing, quiet=True)[0]

    def _fingerprint(self, recipe: Recipe, *more: object) -> str:
        plan = self.plan
        parent = plan.parent and (str(plan.parent), plan.parent.manifest.files)
        settings = ("train", plan.network, plan.options, plan.mode, parent, recipe.identity(), plan.labels)
        fingerprint = hashlib.sha256(msgspec.json.encode((*settings, self.job.seed, *more), order="sorted"))
        for part in (self.training, self.validation):
            fingerprint.update(np.concatenate([[len(part)], part.classes]).tobytes() + part.digests.tobytes())
        return fingerprint.hexdigest()

    def _starting_network(self) -> Network:
        plan, recipe = self.plan, self.plan.recipe
        torch.manual_seed(self.job.seed)
        if plan.parent and plan.mode != "grow":
            network = load_network(self.registry, plan.parent).requires_grad_()
            if plan.mode == "freeze" or plan.labels != plan.parent.manifest.labels:
                weights.start_output(network, len(plan.labels))
        else:
            network = build(plan.network, len(plan.labels), plan.options)
            weights.initialise(network, recipe)
            if plan.parent:
                weights.grow_vgg(network, load_network(self.registry, plan.parent))
            else:
                network.preprocess = fit_preprocessing(self.training, recipe)
        if not recipe.auxiliary_weight:
            network.drop_auxiliary()
        if recipe.dropout is not None:
            weights.set_dropout(network, recipe.dropout)
        return network

    def _fit_output(self) -> _Trained | None:
        """Train on frozen features. Only the leader gets the result."""
        plan, world, parts = self.plan, self.world, (self.training, self.validation, self._empty_images())
        assert plan.parent
        if plan.has_torch:
            model: Network | nn.Linear
            model = network = self._starting_network()
            top, features = network.split()[1], [network_features(network, part, world) for part in parts]
        else:
            features = list(version_features(self.registry, plan.parent, parts, world))
            model = weights.blank_output(features[0].values.shape[1], len(plan.labels))
            top = nn.Sequential(model)
        (training, validation, empty), blank = features, copy.deepcopy(top)
        trainer = fit_output(top, training, validation, plan.recipe, self.job.seed, world)
        if not world.leads:
            return None
        return _Trained(
            model, trainer, assess_output(trainer, blank, training, validation, empty, self._folds())
        )

    def _folds(self) -> Positions:
        """Each training image's fold, or −1. Folds add to a holdout that is small and of our choosing."""
        dataset = self.plan.dataset
        if dataset.val or dataset.test or len(self.validation) >= _AMPLE_HOLDOUT:
            return np.full(len(self.training), -1)
        known = [digest in self.parents_images for digest in self.training.digests.tolist()]
        return np.where(known, -1, assign_folds(self.training))

    def _fit_network(self, checkpoints: Checkpoints | None) -> _Trained | None:
        """Train every layer. Only the leader gets the result."""
        plan, seed, world, network = self.plan, self.job.seed, self.world, self._starting_network()
        if plan.mode == "fine-tune" and plan.parent and plan.labels != plan.parent.manifest.labels:
            # A blank output layer passes the others almost no gradient, which wastes a short run.
            first, second = (
                network_features(network, each, world) for each in (self.training, self.validation)
            )
            recipe = msgspec.structs.replace(frozen(len(self.training)), balance=plan.recipe.balance)
            fit_output(network.split()[1], first, second, recipe, seed, world)
        trainer = Trainer(network, plan.recipe, seed, world, checkpoints)
        training = random_views(self.training, plan.recipe, seed, world.device)
        trainer.fit(training, centre_views(self.validation, world.device), self.remark)
        if not world.leads:
            return None
        return _Trained(
            network,
            trainer,
            assess_network(network, trainer, self.training, self.validation, self._empty_images()),
        )

    def _register(self, trained: _Trained) -> Version:
        plan, parent, (model, trainer, assessment) = self.plan, self.plan.parent, trained
        manifest = Manifest(
            network=plan.network,
            network_options=plan.options,
            preprocessing=plan.preprocessing,
            labels=plan.labels,
            synsets=plan.synsets,
            scales=plan.scales,
            origin=Origin(
                kind="trained",
                source=data_name(self.job.data),
                licence=parent.manifest.origin.licence if parent else None,
                parent=str(parent) if parent else None,
            ),
            fingerprint=self._version_fingerprint,
            details={"training": self._record(trainer, assessment)},
        )
        apply_temperature(model if isinstance(model, nn.Linear) else model.split()[1], assessment.temperature)
        extend = partial(add_output, detector=assessment.detector)
        with scratch_folder() as scratch:
            save_seen(self.seen, seen := scratch / SEEN)
            if isinstance(model, Network):
                return register_network(self.registry, plan.name, model, manifest, {SEEN: seen}, extend)
            assert parent
            return register_head(self.registry, plan.name, parent, model, manifest, {SEEN: seen}, extend)

    def _record(self, trainer: Trainer, assessment: Assessment) -> Any:
        record = {
            "mode": self.plan.mode,
            "seed": self.job.seed,
            **assessment.record(self.plan.labels),
            "epoch": trainer.kept.epoch,
            "images": {
                "train": len(self.training),
                "held_out": len(self.validation),
                "skipped": self.skipped,
            },
            "device": self.world.device.type,
            "processes": self.world.size,
            "run": self.fingerprint,
            "recipe": self.plan.recipe,
            "curves": trainer.curves,
        }
        return msgspec.json.decode(msgspec.json.encode(record))
