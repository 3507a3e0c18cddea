"""Measuring a version's boxes against a CSV of true ones."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import msgspec
from tqdm import tqdm

from cnnreg.datasets import data_name
from cnnreg.datasets.boxes import Example, open_boxes, survey
from cnnreg.datasets.seen import seen_by
from cnnreg.errors import CnnregError, InputError
from cnnreg.registry import Registry, Version
from cnnreg.service.evaluation.statistics import interval
from cnnreg.service.locating.locator import Locator
from cnnreg.service.locating.metrics import ImageBoxes, average_precisions
from cnnreg.service.locating.model import GUESSES, Selection

Remark = Callable[[str], None]


class BoxResult(msgspec.Struct, frozen=True, kw_only=True):
    """As printed and as attached to the version. Errors are shares of the images that hold an object."""

    model: str
    data: str
    tta: str
    scales: tuple[int, ...]
    images: int
    objects: int
    top1_error: float
    top1_error_interval: tuple[float, float]
    top5_error: float
    top5_error_interval: tuple[float, float]
    map: float
    average_precisions: dict[int, float]  # by class index
    trained_on: int  # images left out for this reason
    unreadable: int


def evaluate_boxes(
    registry: Registry,
    version: Version,
    data: Path,
    *,
    scales: Sequence[int] = (),
    device: str = "auto",
    remark: Remark = lambda _: None,
) -> BoxResult:
    scenes = open_boxes(data, for_evaluation=True)
    with Locator(version, registry=registry, scales=scales, device=device) as locator:
        model = locator.model
        readable = survey(scenes, model.labels, model.synsets, remark)
        seen = seen_by(registry, version)
        unseen = [example for example in readable if example.digest not in seen]
        if not any(example.classes for example in unseen):
            raise InputError(f"{version} was trained on the objects in {data}; measure it on other images")
        if trained_on := len(readable) - len(unseen):
            remark(
                f"Warning: leaving out {trained_on} of {len(scenes)} images, which {version} was trained on"
            )
        trials = try_on(locator, unseen, remark)

    occupied = [trial for trial in trials if trial.classes]
    if not occupied:
        raise InputError(f"no image of {data} that holds an object can be read")
    top1, top5 = (sum(not trial.located(guesses) for trial in occupied) for guesses in (1, GUESSES))
    precisions = average_precisions(trials)
    return BoxResult(
        model=str(version),
        data=data_name(data),
        tta=model.method,
        scales=model.scales,
        images=len(trials),
        objects=sum(len(trial.classes) for trial in trials),
        top1_error=top1 / len(occupied),
        top1_error_interval=interval(top1, len(occupied)),
        top5_error=top5 / len(occupied),
        top5_error_interval=interval(top5, len(occupied)),
        map=fmean(precisions.values()),
        average_precisions=precisions,
        trained_on=trained_on,
        unreadable=len(scenes) - trained_on - len(trials),
    )


def try_on(
    locator: Locator, examples: Sequence[Example], remark: Remark = lambda _: None
) -> list[ImageBoxes]:
    """With no threshold, since average precision needs the faint boxes too."""
    outcomes = locator.outcomes((example.content() for example in examples), Selection(threshold=0))
    trials = []
    for example, outcome in zip(
        tqdm(examples, unit=" images", leave=False, disable=None), outcomes, strict=True
    ):
        if isinstance(outcome, InputError):
            remark(f"Skipping {example.image.source}: {outcome}")
        elif isinstance(outcome, CnnregError):
            raise outcome
        else:
            trials.append(ImageBoxes(example.classes, example.boxes * (example.size * 2), outcome.boxes))
    return trials
