"""Measuring one model's protocols side by side. Shares run from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from cnnreg.datasets import Sample, data_name, open_dataset, open_images
from cnnreg.datasets.samples import Remark
from cnnreg.errors import UsageError
from cnnreg.registry import Registry, Version
from cnnreg.service.evaluation import metrics
from cnnreg.service.evaluation.metrics import ByClass, Coverage
from cnnreg.service.evaluation.statistics import Interval, interval, p_value
from cnnreg.service.evaluation.trials import TOP, Answers, Method, Trial, run_trial
from cnnreg.service.inference import protocols
from cnnreg.service.inference.devices import choose_devices
from cnnreg.service.requests.ensemble import Ensemble

BASELINE = "center"


class NoClass(msgspec.Struct, frozen=True):
    """The images that belong to none of the classes."""

    images: int
    unfamiliar: float | None  # the share flagged; None where the model can't tell


class Result(ByClass, frozen=True, kw_only=True):
    """One protocol's figures, as printed and as attached to the version."""

    model: str
    data: str
    tta: str
    scales: tuple[int, ...]  # where the user chose them
    images: int
    top1: float
    top1_interval: Interval
    top5: float
    top5_interval: Interval
    calibration_error: float
    coverage: list[Coverage]
    unfamiliar: float | None  # the share of these images that is flagged; None where the model can't tell
    no_class: NoClass | None
    views: float  # for each image, on average
    images_per_second: float
    device: str
    fixed: int  # top-1 answers against `center`'s
    broke: int
    p_value: float
    trained_on: int  # images left out for this reason
    unreadable: int


@dataclass(frozen=True)
class Evaluation:
    versions: tuple[Version, ...]
    samples: list[Sample]  # those that count
    results: list[Result]  # `center` first
    answers: list[Answers]  # one for each result

    @property
    def best(self) -> tuple[Result, Answers]:
        """The most accurate protocol's; of equals, the first."""
        return max(zip(self.results, self.answers, strict=True), key=lambda pair: pair[0].top1)


def evaluate(
    registry: Registry,
    reference: str,
    data: Path,
    tta: Sequence[str] = (),
    *,
    scales: Sequence[int] = (),
    no_class: Path | None = None,
    device: str = "auto",
    remark: Remark = lambda _: None,
) -> Evaluation:
    """Measure `center` and each protocol in `tta`, which by default is the version's own.

    `no_class` holds images of none of the classes, to measure how many are flagged as unfamiliar.
    """
    versions = Ensemble.resolve(reference, registry.route).versions
    names = dict.fromkeys([BASELINE, *(tta or [protocols.default_name([v.manifest for v in versions])])])
    if scales and not any(name in protocols.TAKE_SCALES for name in names):
        raise UsageError(f"--scales needs --tta {' or --tta '.join(protocols.TAKE_SCALES)}")
    methods = [
        Method(versions, name, tuple(scales) if name in protocols.TAKE_SCALES else ()) for name in names
    ]
    device = choose_devices(device)[0]
    dataset = open_dataset(data, remark, for_evaluation=True)
    others = dataset.no_class + (open_images(no_class, remark) if no_class else [])
    trial = run_trial(registry, methods, data, dataset.for_evaluation, others, device, remark)
    if others and trial.answers[0].unfamiliar is None:
        remark(f"Warning: {methods[0].model} can't flag images of no class; versions from `cnnreg train` can")
    results = [_result(method, trial, at, data_name(data), device) for at, method in enumerate(methods)]
    return Evaluation(versions, trial.samples, results, trial.answers)


def _result(method: Method, trial: Trial, position: int, data: str, device: str) -> Result:
    answers, others, count = trial.answers[position], trial.no_class[position], len(trial.samples)
    right = answers.right()
    top1, top5 = int(right.sum()), int(answers.right(TOP).sum())
    fixed, broke = (int(changed.sum()) for changed in answers.changes_from(trial.answers[0]))
    by_class = metrics.by_class(answers.truth, answers.guesses[:, 0], method.versions[0].manifest.labels)
    return Result(
        model=method.model,
        data=data,
        tta=method.tta,
        scales=method.scales,
        images=count,
        top1=top1 / count,
        top1_interval=interval(top1, count),
        top5=top5 / count,
        top5_interval=interval(top5, count),
        calibration_error=metrics.calibration_error(answers.confidence, right),
        coverage=metrics.coverage(answers.confidence, right),
        unfamiliar=_flagged(answers),
        no_class=NoClass(len(others.truth), _flagged(others)) if len(others.truth) else None,
        views=float(answers.views.mean()),
        images_per_second=answers.images_per_second,
        device=device,
        fixed=fixed,
        broke=broke,
        p_value=p_value(fixed, broke),
        trained_on=trial.trained_on,
        unreadable=trial.unreadable,
        **msgspec.structs.asdict(by_class),
    )


def _flagged(answers: Answers) -> float | None:
    return None if answers.unfamiliar is None else float(answers.unfamiliar.mean())
