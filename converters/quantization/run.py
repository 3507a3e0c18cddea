"""Calibrate on some images, compare with the parent on others, and register the copy if it agrees."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cnnreg.converters.quantization.graphs import quantize_graph
from cnnreg.converters.runtime import Graph
from cnnreg.converters.scratch import scratch_folder
from cnnreg.datasets import Sample, open_images
from cnnreg.datasets.seen import SEEN
from cnnreg.errors import ConflictError, InputError
from cnnreg.images import read_image
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER, Origin, Preprocessing
from cnnreg.service.inference import views
from cnnreg.service.inference.scores import check_finite, softmax

Pixels = NDArray[np.uint8]

# Raise it when the same parent and images would give another graph.
REVISION = 1
FEWEST_CALIBRATION_IMAGES, MOST_CALIBRATION_IMAGES = 4, 128
FEWEST_HELD_OUT = 16
_CALIBRATION_SHARE = 0.2
# Calibration holds every tensor of a batch at once.
_BATCH_PIXELS = 224 * 224


class Report(msgspec.Struct, frozen=True):
    """Kept in the copy's manifest, as details["quantization"]."""

    calibration_images: int
    held_out_images: int
    agreement: float  # the share of held-out images on which the copy and its parent give one top class
    probability_change: float  # the mean absolute change in that class's probability


def quantize(
    registry: Registry,
    reference: str,
    data: Path,
    *,
    name: str | None = None,
    held_out: int = 500,
    min_agreement: float = 0.95,
    on_skip: Callable[[str], None] = lambda message: None,
) -> tuple[Version, Report]:
    """Quantizing again on the same images returns the same version. `on_skip` hears of unreadable ones."""
    parent = registry.resolve(reference)
    _check_parent(parent)
    name = name or f"{parent.name}-int8"
    registry.check_labels(name, parent.manifest.labels)

    samples = open_images(data)
    crops = _distinct_crops(samples, parent.manifest.preprocessing, on_skip)
    count = min(
        max(int(len(samples) * _CALIBRATION_SHARE), FEWEST_CALIBRATION_IMAGES), MOST_CALIBRATION_IMAGES
    )
    # Reading ahead finds too few images before the long work, and keeps enough back if many are copies.
    first = list(islice(crops, count + FEWEST_HELD_OUT))
    if len(first) < FEWEST_CALIBRATION_IMAGES + FEWEST_HELD_OUT:
        raise InputError(
            f"{data} holds {len(first)} different readable images; "
            f"give at least {FEWEST_CALIBRATION_IMAGES + FEWEST_HELD_OUT}, and best several hundred"
        )
    calibration = first[:-FEWEST_HELD_OUT]
    fingerprint = _fingerprint(parent, first, min(held_out, len(samples) - count))
    if existing := registry.find(name, fingerprint):
        report = msgspec.convert(existing.manifest.details["quantization"], Report)
        _check_agreement(parent, report, min_agreement)
        return existing, report
    registry.check_writable()

    source = registry.file(parent, CLASSIFIER)
    quantized = quantize_graph(source, _batches(calibration, "calibrating", len(calibration)))
    others = islice(chain(first[-FEWEST_HELD_OUT:], crops), held_out)
    batches = _batches(others, "comparing", min(held_out, len(samples) - len(calibration)))
    report = _compare(Graph(source), Graph(quantized), batches, len(calibration))
    _check_agreement(parent, report, min_agreement)

    manifest = msgspec.structs.replace(
        parent.manifest,
        scales=(),
        score_grid=None,
        class_grid=None,
        origin=Origin(kind="quantized", parent=str(parent), licence=parent.manifest.origin.licence),
        fingerprint=fingerprint,
        details={"quantization": msgspec.to_builtins(report)},
    )
    with scratch_folder() as scratch:
        (scratch / CLASSIFIER).write_bytes(quantized)
        seen = {SEEN: registry.file(parent, SEEN)} if SEEN in parent.manifest.files else {}
        return registry.register(name, manifest, {CLASSIFIER: scratch / CLASSIFIER, **seen}), report


def _check_parent(parent: Version) -> None:
    manifest = parent.manifest
    if not manifest.trained:
        raise ConflictError(
            f"{parent} is untrained, so it has no answers to keep: quantize a trained version"
        )
    imported = manifest.details.get("import", {})
    if not imported.get("batched", True):
        raise ConflictError(f"{parent} runs image by image: import an export with a dynamic batch axis first")
    if manifest.origin.kind == "quantized" or imported.get("integer"):
        raise ConflictError(
            f"{parent} is quantized already: start from {manifest.origin.parent or 'a float model'}"
        )


def _distinct_crops(
    samples: Sequence[Sample], sizes: Preprocessing, on_skip: Callable[[str], None]
) -> Iterator[Pixels]:
    """Centre crops in a fixed shuffled order, without repeats: a calibration image can't judge."""
    seen = set()
    for sample in random.Random(0).sample(samples, len(samples)):
        try:
            picture = read_image(sample.read(), sizes.resize)
        except InputError as error:
            on_skip(f"{sample.source}: {error}")
            continue
        (view,) = views.centre(np.array([(picture.height, picture.width)]), sizes.resize, sizes.crop)[0]
        (height, width), (top, left) = view[views.CANVAS].tolist(), view[views.CORNER]
        crop = picture.resized(width, height)[top : top + sizes.crop, left : left + sizes.crop].copy()
        if (digest := hashlib.sha256(crop.data).digest()) not in seen:
            seen.add(digest)
            yield crop


def _batches(crops: Iterable[Pixels], task: str, total: int) -> Iterator[Pixels]:
    remaining = iter(tqdm(crops, task, total, unit="image", leave=False, disable=None))
    for crop in remaining:
        yield np.stack([crop, *islice(remaining, max(_BATCH_PIXELS // len(crop) ** 2 - 1, 0))])


def _fingerprint(parent: Version, crops: Iterable[Pixels], held_out: int) -> str:
    digest = hashlib.sha256(msgspec.json.encode([REVISION, str(parent), parent.manifest.files, held_out]))
    for crop in crops:
        digest.update(crop.data)
    return digest.hexdigest()


def _compare(parent: Graph, copy: Graph, batches: Iterable[Pixels], calibration_images: int) -> Report:
    agreeing: list[bool] = []
    changes: list[float] = []
    for pixels in batches:
        before, after = (_probabilities(graph, pixels) for graph in (parent, copy))
        best = before.argmax(axis=1)
        agreeing.extend(after.argmax(axis=1) == best)
        changes.extend(np.abs(after - before)[range(len(best)), best])
    return Report(calibration_images, len(agreeing), float(np.mean(agreeing)), float(np.mean(changes)))


def _probabilities(graph: Graph, pixels: Pixels) -> NDArray[np.float32]:
    probabilities = softmax(graph.run({"pixels": pixels}, ["logits"])["logits"], axis=1)
    check_finite(probabilities)
    return probabilities


def _check_agreement(parent: Version, report: Report, least: float) -> None:
    if report.agreement < least:
        raise ConflictError(
            f"the INT8 copy agrees with {parent} on only {report.agreement:.1%} of {report.held_out_images} "
            f"held-out images, so nothing was registered: give images like those it will see, "
            f"or lower --min-agreement from {100 * least:g}"
        )
