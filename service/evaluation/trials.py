"""Running labelled images through the one inference path."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cnnreg.datasets import Sample, match_classes
from cnnreg.datasets.samples import Remark
from cnnreg.datasets.seen import seen_by
from cnnreg.errors import CnnregError, InputError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.service.classifier import Classifier
from cnnreg.service.inference import protocols

Mask = NDArray[np.bool_]

TOP = 5
_NO_CLASS = -1


@dataclass(frozen=True)
class Method:
    """A model, or an ensemble, under one protocol."""

    versions: tuple[Version, ...]
    tta: str
    scales: tuple[int, ...] = ()

    @property
    def model(self) -> str:
        return "+".join(map(str, self.versions))


@dataclass(frozen=True)
class Answers:
    """One method's answers, with a row for each image."""

    truth: NDArray[np.intp]  # in the method's own order of classes
    guesses: NDArray[np.intp]  # the best five classes, best first
    confidence: NDArray[np.float32]  # the probability of the first
    views: NDArray[np.intp]
    unfamiliar: Mask | None  # None where the model can't tell
    images_per_second: float

    def take(self, rows: Mask) -> Answers:
        columns = self.truth[rows], self.guesses[rows], self.confidence[rows], self.views[rows]
        return Answers(
            *columns, None if self.unfamiliar is None else self.unfamiliar[rows], self.images_per_second
        )

    def right(self, top: int = 1) -> Mask:
        return np.asarray((self.guesses[:, :top] == self.truth[:, None]).any(1))

    def changes_from(self, earlier: Answers) -> tuple[Mask, Mask]:
        """Which of the earlier top answers these fixed, and which they broke."""
        before, after = earlier.right(), self.right()
        return after & ~before, before & ~after


@dataclass(frozen=True)
class Trial:
    """Several methods' answers to the images that all of them could answer, and none was trained on."""

    samples: list[Sample]  # those that have a class
    answers: list[Answers]  # by method
    no_class: list[Answers]  # by method, to the images of no class
    trained_on: int
    unreadable: int


def run_trial(
    registry: Registry,
    methods: Sequence[Method],
    data: Path,
    labelled: Sequence[Sample],
    no_class: Sequence[Sample],
    device: str,
    remark: Remark,
) -> Trial:
    for method in methods:  # refuse the last method before running the first
        _check(method)
    listed, unlabelled = [*labelled, *no_class], [_NO_CLASS] * len(no_class)
    manifests = [method.versions[0].manifest for method in methods]
    truths = np.array([match_classes(labelled, each.labels, each.synsets) + unlabelled for each in manifests])

    versions = list(dict.fromkeys(version for method in methods for version in method.versions))
    seen = set[int]().union(*(seen_by(registry, version) for version in versions))
    unseen = np.array([not (seen and _is_among(sample, seen)) for sample in listed], bool)
    samples, truths = list(compress(listed, unseen)), truths[:, unseen]
    has_class = truths[0] != _NO_CLASS
    trained_on, who = len(listed) - len(samples), " or ".join(map(str, versions))
    if not has_class.any():
        raise InputError(f"{who} was trained on every image of {data}; measure it on other images")
    if trained_on:
        remark(f"Warning: leaving out {trained_on} of {len(listed)} images, which {who} was trained on")

    failures: dict[int, str] = {}
    answers, usable = [], np.ones(len(samples), bool)
    for method, truth in zip(methods, truths, strict=True):
        with Classifier(
            method.versions, registry=registry, tta=method.tta, scales=method.scales, device=device
        ) as classifier:
            answers.append(_answer(classifier, samples, truth, failures))
        usable[list(failures)] = False
        if not (usable & has_class).any():
            raise InputError(f"no image of {data} can be used; the first is {failures[0]}")
    for row in sorted(failures):
        remark(f"Skipping {failures[row]}")
    return Trial(
        samples=list(compress(samples, usable & has_class)),
        answers=[each.take(usable & has_class) for each in answers],
        no_class=[each.take(usable & ~has_class) for each in answers],
        trained_on=trained_on,
        unreadable=len(failures),
    )


def _check(method: Method) -> None:
    for version in method.versions:
        if not version.manifest.labels:
            raise UsageError(
                f"{version} has no classes to measure; give it some with "
                f"`cnnreg train DATA --from {version} --freeze`"
            )
        protocols.choose(method.tta, version.manifest, method.scales)


def _answer(
    classifier: Classifier, samples: Sequence[Sample], truth: NDArray[np.intp], failures: dict[int, str]
) -> Answers:
    count = len(samples)
    guesses = np.zeros((count, min(TOP, len(classifier.labels))), np.intp)
    confidence, views = np.zeros(count, np.float32), np.zeros(count, np.intp)
    unfamiliar, can_tell = np.zeros(count, bool), False
    list(classifier.scores([samples[0].content()]))  # the first run sets the graph up, and is not timed
    started = time.perf_counter()
    outcomes = classifier.scores(map(Sample.content, samples), TOP, probabilities=False)
    for row, outcome in enumerate(tqdm(outcomes, classifier.tta, count, False, unit=" images", disable=None)):
        if isinstance(outcome, InputError):
            failures.setdefault(row, f"{samples[row].source}: {outcome}")
        elif isinstance(outcome, CnnregError):  # leaving it out would flatter the model
            raise CnnregError(f"{classifier.name} failed on {samples[row].source}: {outcome}")
        else:
            guesses[row], confidence[row], views[row] = outcome.classes, outcome.scores[0], outcome.views
            unfamiliar[row], can_tell = bool(outcome.unfamiliar), outcome.unfamiliar is not None
    speed = int((views > 0).sum()) / (time.perf_counter() - started)
    return Answers(truth, guesses, confidence, views, unfamiliar if can_tell else None, speed)


def _is_among(sample: Sample, digests: set[int]) -> bool:
    try:
        return sample.digest() in digests
    except InputError:
        return False  # it is reported when its turn comes
