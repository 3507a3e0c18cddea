"""A whole run: read the boxes, compute features once, fit the head, and register."""

import hashlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import onnx
import torch
from msgspec.structs import replace

from cnnreg.converters.boxes.feature_cache import FeatureCache
from cnnreg.converters.boxes.fitting import fit, usual_epochs
from cnnreg.converters.boxes.network import Backbone, BoxHead
from cnnreg.converters.checks import Check
from cnnreg.converters.convert import load_network
from cnnreg.converters.scratch import scratch_folder
from cnnreg.converters.training.progress import progress_bar
from cnnreg.converters.training.world import join
from cnnreg.datasets import class_names, data_name, match_classes
from cnnreg.datasets.boxes import Example, Scene, open_boxes, survey
from cnnreg.datasets.seen import SEEN, save_seen, seen_by
from cnnreg.errors import CnnregError, ConflictError, InputError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.registry.blobs import measure_file
from cnnreg.registry.manifest import BOXES, WEIGHTS, Manifest
from cnnreg.service.inference.backend import GraphFile
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.protocols import MAX_SCALE, check_scales, takes_any_size
from cnnreg.service.locating.boxes import sides
from cnnreg.service.locating.head import DETAILS, Head
from cnnreg.service.locating.scanning import Scanner
from cnnreg.service.requests.local import each_outcome

Remark = Callable[[str], None]

_FILL = 0.75  # of the network's window, by an object at the scale that suits it


@dataclass(frozen=True, kw_only=True)
class BoxJob:
    boxes: Path
    parent: Version
    detect: bool = False
    name: str | None = None  # by default, the parent's
    scales: Sequence[int] = ()  # by default, from the objects' sizes
    epochs: int | None = None
    seed: int = 0
    device: str = "auto"


def train_boxes(registry: Registry, job: BoxJob, remark: Remark = lambda _: None) -> Version:
    """A version that classifies as its parent does, and has a box head. The same run gives the same one."""
    parent, manifest, name = job.parent, job.parent.manifest, job.name or job.parent.name
    if not takes_any_size(manifest):
        raise ConflictError(f"{parent} takes only one input size, so it has no maps to find boxes in")
    check_scales(job.scales, manifest)
    registry.check_labels(name, manifest.labels)
    registry.check_writable()
    scenes = open_boxes(job.boxes)
    labels = _labels(scenes, manifest, job.detect)
    examples = survey(scenes, labels, manifest.synsets if labels == manifest.labels else (), remark)
    examples.sort(key=lambda example: example.digest)
    crop = manifest.preprocessing.crop
    scales = tuple(sorted(set(job.scales))) or usual_scales(examples, crop, job.detect)
    network = load_network(registry, parent)
    fingerprint = _fingerprint(job, labels, scales, examples)
    if existing := registry.find(name, fingerprint):
        remark(f"{existing} came from these weights, boxes and seed; for another run, change --seed")
        return existing

    backbone = Backbone.of(network, crop)
    with (
        join(job.device) as world,
        scratch_folder() as scratch,
        tempfile.TemporaryFile() as store,
    ):
        if world.size > 1:
            raise UsageError("a box head trains in one process; run it without torchrun")
        remark(f"Computing the features of {len(examples)} images at scales {scales}, on {world.device}")
        onnx.save(backbone.trunk_graph(), graph := scratch / BOXES)
        cache, grid = FeatureCache(store), backbone.features.grid
        with Engine(open_backend(str(world.device))) as engine:
            trunk = engine.backend.open(GraphFile(graph, measure_file(graph).sha256, min(scales)))
            scanner = Scanner("trunk", trunk, {"features": grid}, scales, manifest.preprocessing)
            learnt = _collect(cache, examples, engine, scanner, job.detect, remark)
        del trunk, scanner  # frees the device's memory for training

        torch.manual_seed(job.seed)
        head = BoxHead(backbone.features.channels, len(labels) if job.detect else 1)
        epochs = job.epochs or usual_epochs(cache)
        fit(head, cache, epochs, job.seed, world.device, remark)
        with torch.no_grad():
            onnx.save(backbone.graph(head, scores=not job.detect), graph)
        Check(graph, network).against(
            lambda network, images: Backbone.of(network, crop).outputs(head, images), 1, crop, crop * 4 // 3
        )

        settings = Head(
            grid=grid,
            scales=scales,
            labels=labels if job.detect else (),
            images=len(learnt),
            objects=sum(len(example.classes) for example in learnt),
            epochs=epochs,
            seed=job.seed,
        )
        save_seen(seen_by(registry, parent) | {each.digest for each in learnt}, seen := scratch / SEEN)
        files = {file: registry.file(parent, file) for file in manifest.files} | {BOXES: graph, SEEN: seen}
        return registry.register(name, _manifest(job, settings, fingerprint), files)


def usual_scales(examples: Sequence[Example], crop: int, detect: bool) -> tuple[int, ...]:
    """The short sides at which the larger and the smaller half of the objects suit the network's window."""
    sizes = [np.sqrt((sides(each.boxes) * each.size).prod(-1)) / min(each.size) for each in examples]
    if not detect:  # a regressor need only find each image's main object
        sizes = [np.sort(each)[-1:] for each in sizes]
    ideal = _FILL * crop / np.quantile(np.concatenate(sizes), (0.75, 0.25))
    step = max(1, crop // 7)
    return tuple(sorted({int(np.clip(step * round(scale / step), crop, MAX_SCALE)) for scale in ideal}))


def _labels(scenes: Sequence[Scene], manifest: Manifest, detect: bool) -> tuple[str, ...]:
    """A regressor has the version's classes. A detector has the data's, unless those are the very same."""
    samples = [sample for scene in scenes for sample in scene.samples]
    try:
        matched = set(match_classes(samples, manifest.labels, manifest.synsets))
    except InputError as error:
        if not detect:
            raise InputError(f"{error}, or add --detect to learn classes of your own") from None
        matched = set()
    return class_names(samples) if detect and len(matched) < len(manifest.labels) else manifest.labels


def _collect(
    cache: FeatureCache,
    examples: Sequence[Example],
    engine: Engine,
    scanner: Scanner,
    detect: bool,
    remark: Remark,
) -> list[Example]:
    """Through the engine, so that the head learns from the very views that it will be given."""
    learnt = []
    with progress_bar("Features", len(examples), hidden=False) as bar:
        contents = (example.content() for example in examples)
        outcomes = each_outcome(
            engine,
            lambda images: scanner.reducer(images.sizes, lambda _, scan, __: scan),
            lambda columns: list(columns["value"]),
            contents,
        )
        for example, outcome in zip(examples, outcomes, strict=True):
            bar.update()
            if isinstance(outcome, CnnregError):
                remark(f"Skipping {example.image.source}: {outcome}")
                continue
            learnt.append(example)
            for sheet in outcome["features"]:
                cache.add(sheet, example.classes if detect else [0] * len(example.classes), example.boxes)
    if not any(example.classes for example in learnt):
        raise InputError("no image that has a box can be read")
    return learnt


def _fingerprint(
    job: BoxJob, labels: Sequence[str], scales: Sequence[int], examples: Sequence[Example]
) -> str:
    """By the parent's weights, not its number: once this run has registered, the parent's name leads here."""
    weights = job.parent.manifest.files[WEIGHTS]
    data = [(example.digest, example.classes, example.boxes.tolist()) for example in examples]
    settings = ("boxes", weights, job.detect, labels, scales, job.epochs, job.seed, data)
    return hashlib.sha256(msgspec.json.encode(settings)).hexdigest()


def _manifest(job: BoxJob, head: Head, fingerprint: str) -> Manifest:
    manifest = job.parent.manifest
    origin = replace(
        manifest.origin,
        kind="trained" if manifest.trained else "untrained",  # it still classifies at random
        source=data_name(job.boxes),
        sha256=None,
        parent=str(job.parent),
    )
    details = manifest.details | {DETAILS: msgspec.json.decode(msgspec.json.encode(head))}
    return replace(manifest, origin=origin, fingerprint=fingerprint, details=details, files={})
