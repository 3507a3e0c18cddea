"""An audit, from the data's path to its findings."""

import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cnnreg.datasets import Sample, data_name
from cnnreg.datasets.classes import class_key
from cnnreg.datasets.reading import labelled_samples
from cnnreg.datasets.samples import NO_CLASS, Remark, as_text
from cnnreg.datasets.seen import seen_by
from cnnreg.errors import InputError
from cnnreg.registry import Registry
from cnnreg.service.auditing.copies import SKETCH_SIDE, group_copies, sketch
from cnnreg.service.auditing.findings import (
    ACROSS_CLASSES,
    ACROSS_SPLITS,
    COPY,
    TINY_CLASS,
    UNREADABLE,
    WRONG_LABEL,
    Audit,
    AuditSummary,
    Finding,
)
from cnnreg.service.auditing.labels import Floats, judge_labels
from cnnreg.service.batch.streams import ahead
from cnnreg.service.classifier import Embedder
from cnnreg.service.inference.devices import usable_cores

TINY_BELOW = 10  # training images; or below a tenth of the median class
JUDGED_FROM = 5  # images in a class; with fewer, the others say too little about one of them
LIKELY_WRONG_RATIO = 4  # how much likelier than its label another class must be


class _Images(NamedTuple):
    """Those that can be read."""

    findings: list[Finding]
    features: Floats  # centred, and of length 1
    sketches: NDArray[np.uint8]
    digests: NDArray[np.uint64]


def audit(
    registry: Registry, reference: str, data: Path, *, device: str = "auto", remark: Remark = lambda _: None
) -> Audit:
    """Examine all splits of the data with the features of `reference`. Nothing is written."""
    remarks: list[str] = []

    def note(message: str) -> None:
        remarks.append(as_text(message))
        remark(message)

    findings, version = _one_spelling(labelled_samples(data, note)), registry.resolve(reference)
    with Embedder(version, registry=registry, device=device) as embedder:
        images = _read(findings, embedder)
    if not version.manifest.trained:
        note(f"{version} is untrained, so its features say little; name another --model")
    if not seen_by(registry, version).isdisjoint(images.digests.tolist()):
        note(f"{version} was trained on some of these images, so it may have learnt their wrong labels")

    classes: dict[str, Counter[str]] = {
        label: Counter() for label in sorted({each.label for each in findings})
    }
    for each in images.findings:
        classes[each.label][each.sample.split or "train"] += 1
    tiny = _tiny_classes(classes)
    _mark_wrong_labels(images, note)
    _mark_copies(images)
    for each in findings:
        each.problems += [TINY_CLASS] * (each.label in tiny) + [UNREADABLE] * bool(each.error)

    counts = Counter(problem for each in findings for problem in each.problems)
    summary = AuditSummary(
        data=data_name(data),
        model=str(version),
        images=len(findings),
        classes={label: dict(splits) for label, splits in classes.items()},
        wrong_labels=counts[WRONG_LABEL],
        copies=sum(each.copy_group is not None for each in findings),
        copies_across_classes=counts[ACROSS_CLASSES],
        copies_across_splits=counts[ACROSS_SPLITS],
        tiny_classes=sorted(tiny),
        unreadable=counts[UNREADABLE],
        remarks=remarks,
    )
    return Audit(summary, sorted(findings, key=lambda each: (WRONG_LABEL not in each.problems, -each.doubt)))


def _one_spelling(samples: Sequence[Sample]) -> list[Finding]:
    """A finding for each sample, in which "Cat" and "cat" are one class, as in training."""
    commonest, names = dict[str, str](), dict[str, str]()
    for label, _ in Counter(sample.label for sample in samples).most_common():
        names[label] = commonest.setdefault(class_key(label), label)
    return [Finding(sample, names[sample.label]) for sample in samples]


def _read(findings: Sequence[Finding], embedder: Embedder) -> _Images:
    """Read each file once, for its digest, its sketch and its features. A failure goes into its finding."""
    sketches = np.zeros((len(findings), SKETCH_SIDE, SKETCH_SIDE), np.uint8)
    digests, submitted = np.zeros(len(findings), np.uint64), deque[int]()

    def inspect(at: int) -> tuple[int, bytes | None]:
        sample = findings[at].sample
        try:
            sketches[at], digests[at] = sketch(content := sample.read()), sample.digest(content)
        except InputError as error:
            findings[at].error = str(error)
            return at, None
        return at, content

    def contents() -> Iterator[bytes]:
        inspected = ahead(inspect, range(len(findings)), usable_cores())
        for at, content in tqdm(inspected, "Reading", len(findings), False, unit=" images", disable=None):
            if content:
                submitted.append(at)
                yield content

    rows, features = list[int](), np.empty((0, 0), np.float32)
    for embedding in embedder.embed(contents()):
        at = submitted.popleft()
        findings[at].error = embedding.error
        if embedding.features is not None:
            if not rows:
                features = np.empty((len(findings), len(embedding.features)), np.float32)
            features[len(rows)] = embedding.features
            rows.append(at)
    if not rows:
        raise InputError(
            f"no image can be read; the first is {findings[0].sample.source}: {findings[0].error}"
        )
    features = features[: len(rows)]
    features -= features.mean(0, np.float64)
    features /= np.sqrt(np.einsum("ij,ij->i", features, features)).clip(1e-12)[:, None]
    return _Images([findings[at] for at in rows], features, sketches[rows], digests[rows])


def _tiny_classes(classes: dict[str, Counter[str]]) -> set[str]:
    """By their training images, or by all where the data has none."""
    has_training = any(splits["train"] for splits in classes.values())
    sizes = {label: splits["train"] if has_training else splits.total() for label, splits in classes.items()}
    least = max(TINY_BELOW, statistics.median(sizes.values()) / 10)
    return {label for label, size in sizes.items() if size < least and label != NO_CLASS}


def _mark_wrong_labels(images: _Images, remark: Remark) -> None:
    sizes = Counter(each.label for each in images.findings if each.label != NO_CLASS)
    labels = [label for label, size in sizes.items() if size >= JUDGED_FROM]
    if len(labels) < 2:
        remark(f"Not judging the labels, which needs two classes of {JUDGED_FROM} images or more")
        return
    numbers = {label: number for number, label in enumerate(labels)}
    rows = [at for at, each in enumerate(images.findings) if each.label in numbers]
    judged = [images.findings[at] for at in rows]
    features = images.features if len(rows) == len(images.findings) else images.features[rows]
    verdicts = judge_labels(features, np.array([numbers[each.label] for each in judged]))
    for each, doubt, own, other, likelihood in zip(
        judged, *(column.tolist() for column in verdicts), strict=True
    ):
        each.doubt, each.label_probability = doubt, own
        if likelihood > own:
            each.suggested_class, each.suggested_probability = labels[other], likelihood
        if likelihood > LIKELY_WRONG_RATIO * own:
            each.problems.append(WRONG_LABEL)


def _mark_copies(images: _Images) -> None:
    groups, numbers = defaultdict(list), group_copies(images.features, images.sketches, images.digests)
    for each, number in zip(images.findings, numbers.tolist(), strict=True):
        if number >= 0:
            each.copy_group = number + 1
            groups[number].append(each)
    for group in groups.values():
        problems = [ACROSS_CLASSES] * (len({each.label for each in group}) > 1)
        problems += [ACROSS_SPLITS] * (len({each.sample.split or "train" for each in group}) > 1)
        for each in group:
            each.problems += problems or [COPY]
