"""A whole run: read the data, train, export and register."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import msgspec
import numpy as np
import platformdirs
import torch

from cnnreg.converters.convert import load_network, register_network
from cnnreg.converters.networks import Network, build
from cnnreg.converters.scratch import scratch_folder
from cnnreg.converters.training import weights
from cnnreg.converters.training.checkpoints import Checkpoints, Identity, open_checkpoints
from cnnreg.converters.training.examples import Examples, survey
from cnnreg.converters.training.feeds import centre_views, random_views
from cnnreg.converters.training.frozen import fit_output
from cnnreg.converters.training.loop import Trainer
from cnnreg.converters.training.plan import Job, Plan, make_plan
from cnnreg.converters.training.recipes import FROZEN, Recipe
from cnnreg.converters.training.statistics import fit_preprocessing
from cnnreg.converters.training.world import World, join
from cnnreg.datasets import Sample, data_name, split
from cnnreg.datasets.seen import SEEN, save_seen, seen_by
from cnnreg.errors import ConflictError, InputError, NotFoundError, OverloadedError, listing
from cnnreg.registry import Registry, Version
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import Manifest, Origin

Remark = Callable[[str], None]


def train(registry: Registry, job: Job, remark: Remark = lambda _: None) -> Version | None:
    """The new version, or the one that this very run made before. None in torchrun's other processes."""
    plan = make_plan(registry, job)
    with join(job.device) as world:
        if world.leads:
            if job.resume and not job.resume.is_file():
                raise NotFoundError(f"there is no checkpoint {job.resume}")
            registry.check_writable()
        try:
            return _Run(registry, job, plan, world, remark if world.leads else lambda _: None).finish()
        except torch.OutOfMemoryError:
            advice = f"--set chunk={max(1, plan.recipe.chunk // 2)}"
            raise OverloadedError(f"{world.device} ran out of memory; try {advice}") from None


class _Run:
    def __init__(self, registry: Registry, job: Job, plan: Plan, world: World, remark: Remark) -> None:
        self.registry, self.job, self.plan, self.world, self.remark = registry, job, plan, world, remark
        self.skipped = 0
        self.training, self.validation, self.seen = self._read_data()
        inherited = world.from_leader([measure_file(job.resume)] if job.resume and world.leads else [])
        self.fingerprint = self._fingerprint(plan.recipe, *inherited)
        if self.fingerprint != world.from_leader(self.fingerprint):
            raise ConflictError("torchrun's processes differ in data or options; give all machines the same")

    def finish(self) -> Version | None:
        job, plan, leads = self.job, self.plan, self.world.leads
        existing = self.registry.find(plan.name, self.fingerprint) if leads and not job.keep_epochs else None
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
            network = self._starting_network()
            trainer = self._fit(network, checkpoints)
            if checkpoints is None:
                return None
            self.remark(
                f"Keeping epoch {trainer.kept.epoch}: {trainer.kept.val_accuracy:.2%} right, held out"
            )
            version = self._register(network, trainer)
            checkpoints.discard()
            return version

    def _read_data(self) -> tuple[Examples, Examples, set[int]]:
        plan = self.plan
        held_out = plan.dataset.val or plan.dataset.test
        plan.classes(held_out)  # refuse unknown classes before the long read
        training = self._survey(plan.dataset.train)
        if empty := sorted(set(range(len(plan.labels))) - set(training.classes.tolist())):
            raise InputError(f"no image of {listing(repr(plan.labels[at]) for at in empty)} can be read")
        if held_out:
            validation = self._survey(held_out)
        else:
            parts = split(training.digests.tolist(), training.classes.tolist(), plan.recipe.hold_out)
            training, validation = map(training.take, parts)

        seen = set(training.digests.tolist()) | (
            seen_by(self.registry, plan.parent) if plan.parent else set()
        )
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

    def _fingerprint(self, recipe: Recipe, *more: object) -> str:
        plan = self.plan
        parent = plan.parent and (str(plan.parent), plan.parent.manifest.files)
        settings = ("train", plan.entry.name, plan.options, plan.mode, parent, recipe, plan.labels)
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
            network = build(plan.entry.name, len(plan.labels), plan.options)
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

    def _fit(self, network: Network, checkpoints: Checkpoints | None) -> Trainer:
        recipe, seed, world = self.plan.recipe, self.job.seed, self.world
        if self.plan.mode == "freeze":
            return fit_output(network, (self.training, self.validation), recipe, seed, world)
        if (
            self.plan.mode == "fine-tune"
            and self.plan.parent
            and self.plan.labels != self.plan.parent.manifest.labels
        ):
            # A blank output layer passes the others almost no gradient, which wastes a short run.
            fit_output(network, (self.training, self.validation), FROZEN, seed, world)
        trainer = Trainer(network, recipe, seed, world, checkpoints)
        training = random_views(self.training, recipe, seed, world.device)
        trainer.fit(training, centre_views(self.validation, world.device), self.remark)
        return trainer

    def _register(self, network: Network, trainer: Trainer) -> Version:
        plan, parent = self.plan, self.plan.parent
        manifest = Manifest(
            network=plan.entry.name,
            network_options=plan.options,
            preprocessing=plan.preprocessing,
            labels=plan.labels,
            synsets=plan.synsets,
            scales=plan.entry.scales,
            origin=Origin(
                kind="trained",
                source=data_name(self.job.data),
                licence=parent.manifest.origin.licence if parent else None,
                parent=str(parent) if parent else None,
            ),
            fingerprint=self.fingerprint,
            details={"training": self._record(trainer)},
        )
        with scratch_folder() as scratch:
            save_seen(self.seen, seen := scratch / SEEN)
            return register_network(self.registry, plan.name, network, manifest, {SEEN: seen})

    def _record(self, trainer: Trainer) -> Any:
        record = {
            "mode": self.plan.mode,
            "seed": self.job.seed,
            "accuracy": trainer.kept.val_accuracy,
            "epoch": trainer.kept.epoch,
            "images": {
                "train": len(self.training),
                "held_out": len(self.validation),
                "skipped": self.skipped,
            },
            "device": self.world.device.type,
            "processes": self.world.size,
            "recipe": self.plan.recipe,
            "curves": trainer.curves,
        }
        return msgspec.json.decode(msgspec.json.encode(record))
