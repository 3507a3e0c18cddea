"""A paired comparison of two versions, and the decision whether one may replace the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import msgspec
import numpy as np

from cnnreg.datasets import data_name, open_dataset
from cnnreg.datasets.samples import Remark
from cnnreg.errors import listing
from cnnreg.registry import Registry, Version
from cnnreg.service.evaluation.measuring import BASELINE
from cnnreg.service.evaluation.metrics import FEW_IMAGES, balanced_accuracy
from cnnreg.service.evaluation.statistics import (
    Interval,
    balanced_noise,
    binomial_tail,
    difference_interval,
    p_value,
)
from cnnreg.service.evaluation.trials import Answers, Method, Trial, run_trial

# How often chance alone may make any one of the classes look lost. A wrong refusal costs a second look, and
# a wrong promotion costs a class, so this is laxer than the usual 0.05.
FALSE_ALARM_RATE = 0.1
PROOF_OF_A_CLASS = 3  # right answers; to go from so many to none is a loss, however much else has changed
MANY_CLASSES = 50  # among more, chance alone takes a few right answers from some class or other
TOLERATED_LOSS = 0.02  # in accuracy; data that can't rule out a greater one is too small to tell


class ClassChange(msgspec.Struct, frozen=True, kw_only=True):
    """Both versions' answers to one class's images."""

    label: str
    images: int
    current_right: int
    candidate_right: int
    fixed: int
    broke: int
    lost: bool

    @property
    def recall_gain(self) -> float:
        return (self.fixed - self.broke) / self.images


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """Two versions' top-1 answers to the same images, none of which either was trained on."""

    candidate: str
    current: str
    data: str
    tta: str
    images: int
    candidate_top1: float
    current_top1: float
    gain_interval: Interval  # of the candidate's top-1 accuracy less the current one's
    candidate_balanced_accuracy: float
    current_balanced_accuracy: float
    fixed: int  # by the candidate
    broke: int
    p_value: float
    trained_on: int
    unreadable: int
    passed: bool
    refusal: str | None  # why not
    warnings: list[str]  # what the data is too small to tell
    classes: list[ClassChange]  # those that have images, in the current version's order

    def worst(self, most: int) -> list[ClassChange]:
        """The lost classes, and then the others from the greatest fall in recall."""
        return sorted(self.classes, key=lambda c: (not c.lost, c.recall_gain, -c.images))[:most]


@dataclass(frozen=True)
class Pairing:
    """Two versions' answers, the current one's first."""

    current: Version
    candidate: Version
    data: str
    tta: str
    trial: Trial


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
    """Measure both versions on the same images, and decide whether the candidate passes the gate."""
    return decide(pair(registry, candidate, current, data, tta, device, remark))


def pair(
    registry: Registry,
    candidate: Version,
    current: Version,
    data: Path,
    tta: str,
    device: str,
    remark: Remark,
) -> Pairing:
    """Run both versions. They may order and spell the data's classes differently."""
    samples = open_dataset(data, remark, for_evaluation=True).for_evaluation
    methods = [Method((current,), tta), Method((candidate,), tta)]
    trial = run_trial(registry, methods, data, samples, (), device, remark)
    return Pairing(current, candidate, data_name(data), tta, trial)


def decide(pairing: Pairing) -> Comparison:
    """The candidate passes if it is right as often, is not clearly worse by class, and has lost no class."""
    trial, count = pairing.trial, len(pairing.trial.samples)
    before, after = trial.answers
    classes = list(_class_changes(before, after, pairing.current.manifest.labels))
    measured = [each for each in classes if each.images]
    fixed, broke = sum(each.fixed for each in measured), sum(each.broke for each in measured)
    refusal, gain = _refusal(pairing, measured), difference_interval(fixed, broke, count)
    return Comparison(
        candidate=str(pairing.candidate),
        current=str(pairing.current),
        data=pairing.data,
        tta=pairing.tta,
        images=count,
        candidate_top1=float(after.right().mean()),
        current_top1=float(before.right().mean()),
        gain_interval=gain,
        candidate_balanced_accuracy=balanced_accuracy(before.truth, after.right()),
        current_balanced_accuracy=balanced_accuracy(before.truth, before.right()),
        fixed=fixed,
        broke=broke,
        p_value=p_value(fixed, broke),
        trained_on=trial.trained_on,
        unreadable=trial.unreadable,
        passed=refusal is None,
        refusal=refusal,
        warnings=list(_warnings(classes, gain, count)),
        classes=measured,
    )


def _class_changes(before: Answers, after: Answers, labels: Sequence[str]) -> Iterator[ClassChange]:
    images, right, fixes, breaks = (
        np.bincount(before.truth[rows], minlength=len(labels)).tolist()
        for rows in (slice(None), before.right(), *after.changes_from(before))
    )
    answerable, all_broke, known = sum(right) + sum(fixes), sum(breaks), sum(map(bool, right))
    for label, size, had, fixed, broke in zip(labels, images, right, fixes, breaks, strict=True):
        # Among the other classes' images that either version gets right, by Laplace's rule of succession.
        usual_breakage = (all_broke - broke + 1) / (answerable - had - fixed + 2)
        has = had + fixed - broke
        yield ClassChange(
            label=label,
            images=size,
            current_right=had,
            candidate_right=has,
            fixed=fixed,
            broke=broke,
            lost=_is_lost(had, has, usual_breakage, known),
        )


def _is_lost(had: int, has: int, usual_breakage: float, classes: int) -> bool:
    """Whether a class's right answers fell by half or more, and by more than chance explains."""
    if not had or 2 * has > had:
        return False
    vanished = has == 0 and had >= PROOF_OF_A_CLASS and classes <= MANY_CLASSES
    return vanished or binomial_tail(had - has, had, usual_breakage) <= FALSE_ALARM_RATE / classes


def _refusal(pairing: Pairing, classes: Sequence[ClassChange]) -> str | None:
    """Why the candidate may not replace the current version, going by the classes that have images."""
    fixed, broke, images = zip(*((each.fixed, each.broke, each.images) for each in classes), strict=True)
    top1_gain = (sum(fixed) - sum(broke)) / sum(images)
    balanced_gain = fmean(each.recall_gain for each in classes)
    by_gain, current = sorted(classes, key=lambda each: each.recall_gain), pairing.current
    subject = f"on {pairing.data}, {pairing.candidate}"
    worse = [f"is worse than {current}"] * (top1_gain < 0)
    if lost := [_recognised(each) for each in classes if each.lost]:
        reasons = [*worse, f"has lost the class{'es' * (len(lost) > 1)} {listing(lost, 3)}"]
        return f"{subject} {' and '.join(reasons)}"
    if top1_gain < 0 and balanced_gain > TOLERATED_LOSS:
        return (
            f"{subject} is {-100 * top1_gain:.1f} points worse than {current} in top-1, but "
            f"{100 * balanced_gain:.1f} better in balanced accuracy, as in {_recognised(by_gain[-1])}; "
            "if you want that trade, move the alias without --gate"
        )
    if worse:
        return f"{subject} {worse[0]}"
    if -balanced_gain > max(TOLERATED_LOSS, balanced_noise(fixed, broke, images)):
        return (
            f"{subject} is {-100 * balanced_gain:.1f} points worse than {current} in balanced accuracy, "
            f"as in {_recognised(by_gain[0])}"
        )
    return None


def _recognised(each: ClassChange) -> str:
    way = "up" if each.recall_gain > 0 else "down"
    return f"{each.label!r} ({each.candidate_right} of {each.images} right, {way} from {each.current_right})"


def _warnings(classes: Sequence[ClassChange], gain: Interval, count: int) -> Iterator[str]:
    low, high = gain
    if low < -TOLERATED_LOSS and high > 0:
        yield (
            f"the holdout is too small to tell which is better: on {count} images, the candidate may be "
            f"from {-100 * low:.1f} points worse to {100 * high:.1f} better"
        )
    few = sorted((c for c in classes if c.images < FEW_IMAGES and not c.lost), key=lambda c: c.images)
    if few:
        yield (
            f"the holdout is too small to tell whether a class with under {FEW_IMAGES} images is lost: "
            + listing((f"{each.label!r} has {each.images}" for each in few), 5)
        )
