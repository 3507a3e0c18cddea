"""A paired comparison of two versions, and the decision whether one may replace the other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from cnnreg.datasets import data_name, open_dataset
from cnnreg.datasets.samples import Remark
from cnnreg.errors import listing
from cnnreg.registry import Registry, Version
from cnnreg.service.evaluation.measuring import BASELINE
from cnnreg.service.evaluation.metrics import FEW_IMAGES, balanced_accuracy
from cnnreg.service.evaluation.statistics import Interval, binomial_tail, difference_interval, p_value
from cnnreg.service.evaluation.trials import Method, Trial, run_trial

# How often chance alone may make any one of the classes look lost. A wrong refusal costs a second look, and
# a wrong promotion costs a class, so this is laxer than the usual 0.05.
FALSE_ALARM_RATE = 0.1
PROOF_OF_A_CLASS = 3  # right answers; to go from so many to none is a loss, however much else has changed
TOLERATED_LOSS = 0.02  # in top-1 accuracy; data that can't rule out a greater one is too small to tell


class ClassChange(msgspec.Struct, frozen=True, kw_only=True):
    label: str
    images: int
    current_right: int
    candidate_right: int
    fixed: int
    broke: int
    lost: bool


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
        return sorted(self.classes, key=lambda c: (not c.lost, (c.fixed - c.broke) / c.images, -c.images))[
            :most
        ]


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
    """The candidate passes if it is right at least as often, and has lost no class."""
    trial, labels = pairing.trial, pairing.current.manifest.labels
    before, after = trial.answers
    fixes, breaks = after.changes_from(before)
    count, fixed, broke = len(trial.samples), int(fixes.sum()), int(breaks.sum())
    images, right, fixed_in, broke_in = (
        np.bincount(before.truth[rows], minlength=len(labels)).tolist()
        for rows in (slice(None), before.right(), fixes, breaks)
    )
    answerable, known = sum(right) + fixed, sum(map(bool, right))
    classes = []
    for label, size, had, gained, missed in zip(labels, images, right, fixed_in, broke_in, strict=True):
        # Among the other classes' images that either version gets right, by Laplace's rule of succession.
        usual_breakage = (broke - missed + 1) / (answerable - had - gained + 2)
        has = had + gained - missed
        change = ClassChange(
            label=label,
            images=size,
            current_right=had,
            candidate_right=has,
            fixed=gained,
            broke=missed,
            lost=_is_lost(had, has, usual_breakage, known),
        )
        classes.append(change)

    refusal, gain = _refusal(pairing, classes, fixed - broke), difference_interval(fixed, broke, count)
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
        classes=[each for each in classes if each.images],
    )


def _is_lost(had: int, has: int, usual_breakage: float, classes: int) -> bool:
    """Whether a class's right answers fell by half or more, and by more than chance explains."""
    if not had or 2 * has > had:
        return False
    vanished = has == 0 and had >= PROOF_OF_A_CLASS
    return vanished or binomial_tail(had - has, had, usual_breakage) <= FALSE_ALARM_RATE / classes


def _refusal(pairing: Pairing, classes: Sequence[ClassChange], gain: int) -> str | None:
    lost = [
        f"{each.label!r} ({each.candidate_right} of {each.images} right, down from {each.current_right})"
        for each in classes
        if each.lost
    ]
    reasons = [f"is worse than {pairing.current}"] * (gain < 0)
    if lost:
        reasons.append(f"has lost the class{'es' * (len(lost) > 1)} {listing(lost, 3)}")
    return f"{pairing.candidate} {' and '.join(reasons)} on {pairing.data}" if reasons else None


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
