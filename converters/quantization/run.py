"""Calibrate on some images, compare with the parent on others, and register the copy if it agrees."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import batched, chain, islice
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cnnreg.converters.quantization.graphs import quantize_graph
from cnnreg.converters.quantization.inputs import Inputs, Pixels, batches, distinct_inputs
from cnnreg.converters.runtime import CpuSession
from cnnreg.converters.scratch import scratch_folder
from cnnreg.datasets import open_images
from cnnreg.datasets.seen import SEEN
from cnnreg.errors import ConflictError, InputError
from cnnreg.registry import Registry, Version
from cnnreg.registry.manifest import CLASSIFIER, CONVOLUTIONAL, Activation, Origin
from cnnreg.service.inference.scores import ACTIVATIONS, check_finite

# Raise it when the same parent and images would give other graphs.
REVISION = 2
FEWEST_CALIBRATION_IMAGES, MOST_CALIBRATION_IMAGES = 4, 128
FEWEST_HELD_OUT = 16
_CALIBRATION_SHARE = 0.2
_COMPARED_AT_ONCE = 64  # images


class QuantizationReport(msgspec.Struct, frozen=True):
    """Kept in the copy's manifest, as details["quantization"]."""

    calibration_images: int
    held_out_images: int
    agreement: float  # the share of held-out images on which the copy and its parent give one top class
    probability_change: float  # the mean absolute change in that class's probability
    dense_agreement: float | None = None  # `agreement` of the fully-convolutional graphs, on whole images


def quantize(
    registry: Registry,
    reference: str,
    data: Path,
    *,
    name: str | None = None,
    held_out: int = 500,
    min_agreement: float = 0.95,
    remark: Callable[[str], None] = lambda _: None,
) -> tuple[Version, QuantizationReport]:
    """Register an INT8 copy, or return the one made on these images. `remark` hears of unreadable ones."""
    parent = registry.resolve(reference)
    _check_parent(parent)
    name = name or f"{parent.name}-int8"
    registry.check_labels(name, parent.manifest.labels)

    samples = open_images(data, remark)
    inputs = distinct_inputs(samples, parent.manifest, remark)
    count = min(
        max(int(len(samples) * _CALIBRATION_SHARE), FEWEST_CALIBRATION_IMAGES), MOST_CALIBRATION_IMAGES
    )
    # Reading ahead finds too few images before the long work, and keeps enough back if many are copies.
    first = list(islice(inputs, count + FEWEST_HELD_OUT))
    if len(first) < FEWEST_CALIBRATION_IMAGES + FEWEST_HELD_OUT:
        raise InputError(
            f"{data} holds {len(first)} different readable images; "
            f"give at least {FEWEST_CALIBRATION_IMAGES + FEWEST_HELD_OUT}, and best several hundred"
        )
    calibration = first[:-FEWEST_HELD_OUT]
    fingerprint = _fingerprint(parent, first, min(held_out, len(samples) - count))
    if existing := registry.find(name, fingerprint):
        report = msgspec.convert(existing.manifest.details["quantization"], QuantizationReport)
        _check_agreement(parent, report, min_agreement)
        return existing, report
    registry.check_writable()

    sources = {file: registry.file(parent, file) for file in first[0]}
    with scratch_folder() as scratch:
        files = {file: scratch / file for file in sources}
        for file, source in sources.items():
            images = _progress((each[file] for each in calibration), f"calibrating {file}", len(calibration))
            files[file].write_bytes(quantize_graph(source, batches(images)))
        rest = islice(chain(first[-FEWEST_HELD_OUT:], inputs), held_out)
        others = _progress(rest, "comparing", min(held_out, len(samples) - len(calibration)))
        pairs = {file: (CpuSession(sources[file]), CpuSession(files[file])) for file in sources}
        report = _compare(pairs, others, parent.manifest.activation, len(calibration))
        _check_agreement(parent, report, min_agreement)

        manifest = msgspec.structs.replace(
            parent.manifest,
            origin=Origin(kind="quantized", parent=str(parent), licence=parent.manifest.origin.licence),
            fingerprint=fingerprint,
            details={"quantization": msgspec.to_builtins(report)},
        )
        if SEEN in parent.manifest.files:
            files[SEEN] = registry.file(parent, SEEN)
        return registry.register(name, manifest, files), report


def _check_parent(parent: Version) -> None:
    manifest = parent.manifest
    if not manifest.trained:
        raise ConflictError(
            f"{parent} is untrained, so it has no answers to keep: quantize a trained version"
        )
    if not manifest.labels:
        raise ConflictError(f"{parent} is a backbone without classes: quantize a version trained from it")
    imported = manifest.details.get("import", {})
    if not imported.get("batched", True):
        raise ConflictError(f"{parent} runs image by image: import an export with a dynamic batch axis first")
    if manifest.origin.kind == "quantized" or imported.get("integer"):
        raise ConflictError(
            f"{parent} is quantized already: start from {manifest.origin.parent or 'a float model'}"
        )


def _progress[Item](images: Iterable[Item], task: str, total: int) -> Iterable[Item]:
    return tqdm(images, task, total, unit="image", leave=False, disable=None)


def _fingerprint(parent: Version, images: Iterable[Inputs], held_out: int) -> str:
    digest = hashlib.sha256(msgspec.json.encode([REVISION, str(parent), parent.manifest.files, held_out]))
    for inputs in images:
        digest.update(inputs[CLASSIFIER].data)
    return digest.hexdigest()


def _compare(
    pairs: Mapping[str, tuple[CpuSession, CpuSession]],
    images: Iterable[Inputs],
    activation: Activation,
    calibrated: int,
) -> QuantizationReport:
    """`pairs` has the parent's and the copy's graph for each file."""
    agreeing: dict[str, list[bool]] = defaultdict(list)
    changes: list[float] = []
    for chunk in batched(images, _COMPARED_AT_ONCE, strict=False):
        for file, graphs in pairs.items():
            for pixels in batches(inputs[file] for inputs in chunk):
                before, after = (_probabilities(graph, pixels, activation) for graph in graphs)
                best = before.argmax(axis=1)
                agreeing[file].extend(after.argmax(axis=1) == best)
                if file == CLASSIFIER:
                    changes.extend(np.abs(after - before)[range(len(best)), best])
    shares = {file: float(np.mean(each)) for file, each in agreeing.items()}
    return QuantizationReport(
        calibrated, len(changes), shares[CLASSIFIER], float(np.mean(changes)), shares.get(CONVOLUTIONAL)
    )


def _probabilities(graph: CpuSession, pixels: Pixels, activation: Activation) -> NDArray[np.float32]:
    probabilities = ACTIVATIONS[activation](graph.run({"pixels": pixels}, ["logits"])["logits"], 1)
    check_finite(probabilities)
    return probabilities


def _check_agreement(parent: Version, report: QuantizationReport, least: float) -> None:
    for agreement, views in ((report.agreement, "cropped"), (report.dense_agreement, "whole")):
        if agreement is not None and agreement < least:
            raise ConflictError(
                f"the INT8 copy agrees with {parent} on only {agreement:.1%} of {report.held_out_images} "
                f"held-out images ({views}), so nothing was registered: give images like those it will see, "
                f"or lower --min-agreement from {100 * least:g}"
            )
