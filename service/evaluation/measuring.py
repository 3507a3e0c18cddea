"""Running labelled images through the one inference path."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from cnnreg.datasets import Sample, data_name, match_classes, open_dataset
from cnnreg.datasets.seen import seen_by
from cnnreg.errors import CnnregError, InputError, UsageError
from cnnreg.registry import Registry, Version
from cnnreg.service.classifier import Classifier
from cnnreg.service.evaluation.results import Answers, Comparison, Evaluation, Result
from cnnreg.service.evaluation.statistics import interval, p_value
from cnnreg.service.inference import protocols
from cnnreg.service.inference.devices import choose_devices
from cnnreg.service.requests.ensemble import Ensemble

Remark = Callable[[str], None]

BASELINE = "center"
_TOP = 5


@dataclass(frozen=True)
class _Method:
    versions: tuple[Version, ...]
    tta: str
    scales: tuple[int, ...] = ()

    @property
    def model(self) -> str:
        return "+".join(map(str, self.versions))


@dataclass(frozen=True)
class _Trial:
    """Several methods' answers to the images that all of them could answer."""

    samples: list[Sample]
    classes: NDArray[np.intp]
    answers: list[Answers]
    trained_on: int
    unreadable: int

    def changes(self, answers: Answers) -> tuple[int, int]:
        """How many of the first method's answers these fixed, and how many they broke."""
        before, after = self.answers[0].right(self.classes), answers.right(self.classes)
        return int((after & ~before).sum()), int((before & ~after).sum())


def evaluate(
    registry: Registry,
    reference: str,
    data: Path,
    tta: Sequence[str] = (),
    *,
    scales: Sequence[int] = (),
    device: str = "auto",
    remark: Remark = lambda _: None,
) -> Evaluation:
    """Measure `center` and each protocol in `tta`, which by default is the version's own."""
    versions = Ensemble.resolve(reference, registry.route).versions
    names = dict.fromkeys([BASELINE, *(tta or [protocols.default_name([v.manifest for v in versions])])])
    if scales and not any(name in protocols.TAKE_SCALES for name in names):
        raise UsageError(f"--scales needs --tta {' or --tta '.join(protocols.TAKE_SCALES)}")
    methods = [
        _Method(versions, name, tuple(scales) if name in protocols.TAKE_SCALES else ()) for name in names
    ]
    device = choose_devices(device)[0]
    trial = _try(registry, methods, data, device, remark)

    count, results = len(trial.samples), []
    for method, answers in zip(methods, trial.answers, strict=True):
        top1, top5 = (int(answers.right(trial.classes, top).sum()) for top in (1, _TOP))
        fixed, broke = trial.changes(answers)
        result = Result(
            model=method.model,
            data=data_name(data),
            tta=method.tta,
            scales=method.scales,
            images=count,
            top1=top1 / count,
            top1_interval=interval(top1, count),
            top5=top5 / count,
            top5_interval=interval(top5, count),
            views=float(answers.views.mean()),
            images_per_second=answers.images_per_second,
            device=device,
            fixed=fixed,
            broke=broke,
            p_value=p_value(fixed, broke),
            trained_on=trial.trained_on,
            unreadable=trial.unreadable,
        )
        results.append(result)
    return Evaluation(versions, trial.samples, trial.classes, results, trial.answers)


def compare(
    registry: Registry,
    candidate: Version,
    current: Version,
    data: Path,
    *,
    tta: str = BASELINE,
    device: str = "auto",
    remark: Remark = lambda _: None,
) -> Comparison:
    """A paired comparison of two versions with the same labels."""
    trial = _try(registry, [_Method((current,), tta), _Method((candidate,), tta)], data, device, remark)
    before, after = (float(answers.right(trial.classes).mean()) for answers in trial.answers)
    fixed, broke = trial.changes(trial.answers[1])
    return Comparison(
        candidate=str(candidate),
        current=str(current),
        tta=tta,
        images=len(trial.samples),
        candidate_top1=after,
        current_top1=before,
        fixed=fixed,
        broke=broke,
        p_value=p_value(fixed, broke),
        trained_on=trial.trained_on,
        unreadable=trial.unreadable,
    )


def _try(registry: Registry, methods: Sequence[_Method], data: Path, device: str, remark: Remark) -> _Trial:
    versions = Ensemble.of(list(dict.fromkeys(each for m in methods for each in m.versions))).versions
    for method in methods:  # refuse the last protocol before running the first
        for version in method.versions:
            protocols.choose(method.tta, version.manifest, method.scales)
    listed = open_dataset(data).for_evaluation
    classes = np.array(match_classes(listed, versions[0].manifest.labels, versions[0].manifest.synsets))

    seen = set[int]().union(*(seen_by(registry, version) for version in versions))
    unseen = np.array([not (seen and _is_among(sample, seen)) for sample in listed])
    samples, classes = list(compress(listed, unseen)), classes[unseen]
    trained_on, who = len(listed) - len(samples), " or ".join(map(str, versions))
    if not samples:
        raise InputError(f"{who} was trained on every image of {data}; measure it on other images")
    if trained_on:
        remark(f"Warning: leaving out {trained_on} of {len(listed)} images, which {who} was trained on")

    failures: dict[int, str] = {}
    answers = []
    for method in methods:
        with Classifier(
            method.versions, registry=registry, tta=method.tta, scales=method.scales, device=device
        ) as classifier:
            answers.append(_answer(classifier, samples, failures))
        if len(failures) == len(samples):
            raise InputError(f"no image of {data} can be used; the first is {failures[0]}")
    for row in sorted(failures):
        remark(f"Skipping {failures[row]}")
    usable = np.array([row not in failures for row in range(len(samples))])
    answers = [each.take(usable) for each in answers]
    return _Trial(list(compress(samples, usable)), classes[usable], answers, trained_on, len(failures))


def _answer(classifier: Classifier, samples: Sequence[Sample], failures: dict[int, str]) -> Answers:
    count = len(samples)
    guesses = np.zeros((count, min(_TOP, len(classifier.labels))), np.intp)
    confidence, views = np.zeros(count, np.float32), np.zeros(count, np.intp)
    list(classifier.scores([_content(samples[0])]))  # the first run sets the graph up, and is not timed
    started = time.perf_counter()
    outcomes = classifier.scores(map(_content, samples), _TOP)
    for row, outcome in enumerate(tqdm(outcomes, classifier.tta, count, False, unit=" images", disable=None)):
        if isinstance(outcome, InputError):
            failures.setdefault(row, f"{samples[row].source}: {outcome}")
        elif isinstance(outcome, CnnregError):  # leaving it out would flatter the model
            raise CnnregError(f"{classifier.name} failed on {samples[row].source}: {outcome}")
        else:
            guesses[row], confidence[row], views[row] = outcome.classes, outcome.scores[0], outcome.views
    return Answers(guesses, confidence, views, int((views > 0).sum()) / (time.perf_counter() - started))


def _content(sample: Sample) -> bytes | CnnregError:
    try:
        return sample.read()
    except InputError as error:
        return error


def _is_among(sample: Sample, digests: set[int]) -> bool:
    try:
        return sample.digest() in digests
    except InputError:
        return False  # it is reported when its turn comes
