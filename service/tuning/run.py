"""Tuning a version: trace each protocol, fit its threshold, check it on other images, and time it."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np
from tqdm import tqdm

from cnnreg.datasets import Sample, data_name
from cnnreg.errors import CnnregError, InputError, UsageError, listing
from cnnreg.registry import Registry, Version
from cnnreg.service.inference import protocols
from cnnreg.service.inference.devices import open_backend
from cnnreg.service.inference.engine import Engine
from cnnreg.service.inference.views import Ints
from cnnreg.service.inference.voting import VotingModel
from cnnreg.service.requests.local import Loaded
from cnnreg.service.requests.operations import Classify
from cnnreg.service.tuning import fitting
from cnnreg.service.tuning.images import Remark, TuningImages, select
from cnnreg.service.tuning.traces import ReplayedAnswers, Traces, trace

ALL = "all"
# The others have some 150 views each, which takes a CPU hours to trace.
USUAL_PROTOCOLS = ("adaptive", "adaptive-dense", "adaptive-multi-scale")
CHECK_SHARE = 0.25  # of the images, which no threshold is fitted to
FEWEST_IMAGES = 20
_TIMING_SECONDS, _FEWEST_TIMED = 3, 8  # for a full protocol, whose cost hardly varies between images


class Fit(msgspec.Struct, frozen=True):
    """A fitted threshold, and the shares of images for which it keeps the full protocol's top class."""

    full: str
    threshold: float
    agreement: float  # on the images that were kept for the check
    bound: float  # the least agreement on new images, with 95% confidence, by the images that were fitted to
    refitted: bool  # whether the check failed, so that its images were fitted to as well


class ProtocolMeasurement(msgspec.Struct, frozen=True):
    tta: str
    views: float  # for each image, on average
    work: float  # the same, in crops
    images_per_second: float
    top1: float | None
    fit: Fit | None  # of a protocol that stops early


class Choice(msgspec.Struct, frozen=True):
    """The quickest protocol that gives a full protocol's top class as often as was asked."""

    level: str
    tta: str
    speedup: float


class Tuning(msgspec.Struct, frozen=True, kw_only=True):
    """The result of a tuning, as it is printed and attached to the version."""

    model: str
    data: str
    device: str
    target: float
    fitted_images: int
    checked_images: int
    unreadable: int
    thresholds: dict[str, float]
    protocols: list[ProtocolMeasurement]  # the quickest first
    quickest: list[Choice]


def tune(
    registry: Registry,
    version: Version,
    data: Path,
    tta: Sequence[str] = (),
    *,
    agreement: float = 0.995,
    limit: int = 2000,
    device: str = "auto",
    remark: Remark = lambda _: None,
) -> Tuning:
    """Fit the thresholds of the protocols in `tta`, on up to `limit` images. It attaches nothing."""
    names = _to_tune(version, tta, remark)
    selection = select(registry, version, data, limit, remark)
    with Engine(open_backend(device)) as engine:
        tuner = _Tuner(engine, registry, version, selection, remark)
        if tuner.fitted < (needed := fitting.images_needed(agreement)):
            remark(
                f"Warning: it takes {math.ceil(needed / (1 - CHECK_SHARE)):,} images to show an agreement of "
                f"{100 * agreement:g}%; with {len(tuner.samples):,}, thresholds may rise but won't fall"
            )
        for name in names:
            tuner.tune(name, agreement)
    measured = sorted(tuner.measurements.values(), key=lambda each: -each.images_per_second)
    return Tuning(
        model=str(version),
        data=data_name(data),
        device=engine.backend.description,
        target=agreement,
        fitted_images=tuner.fitted,
        checked_images=len(tuner.samples) - tuner.fitted,
        unreadable=selection.unreadable + len(selection.samples) - len(tuner.samples),
        thresholds={each.tta: each.fit.threshold for each in measured if each.fit},
        protocols=measured,
        quickest=[tuner.quickest(protocols.named(name).full or name, agreement) for name in names],
    )


def _to_tune(version: Version, tta: Sequence[str], remark: Remark) -> list[str]:
    """Name the adaptive protocols to tune. In `tta`, a full protocol stands for its adaptive form."""
    manifest = version.manifest
    if len(manifest.labels) < 2:
        raise UsageError(f"{version} has no classes to choose between, so there is nothing to tune")
    adaptive = {each.full: name for name, each in protocols.PROTOCOLS.items() if each.stops_early}
    suitable = [name for name in protocols.suitable(manifest) if name in adaptive.values()]
    if ALL in tta:
        return suitable
    if not tta and (others := [name for name in suitable if name not in USUAL_PROTOCOLS]):
        remark(f"To tune {listing(others)} too, which takes far longer, add --tta {ALL}")
    names = [adaptive.get(name, name) for name in tta] or [
        name for name in suitable if name in USUAL_PROTOCOLS
    ]
    for name in names:
        if not protocols.choose(name, manifest).stops_early:
            raise UsageError(f"{name} has no threshold; {version} has one for {listing(suitable)}")
    return list(dict.fromkeys(names))


class _Tuner:
    """Fits and times protocols one by one. It begins with `center`, which finds the unusable images."""

    def __init__(
        self, engine: Engine, registry: Registry, version: Version, selection: TuningImages, remark: Remark
    ) -> None:
        self._engine, self._files, self._version, self._remark = engine, registry.file, version, remark
        self._classes: dict[str, Ints] = {}
        self.measurements: dict[str, ProtocolMeasurement] = {}
        classes, speed = self._run(self._load("center"), selection.samples)
        usable = classes >= 0
        self.samples = list(compress(selection.samples, usable))
        if len(self.samples) < FEWEST_IMAGES:
            raise InputError(
                f"tuning takes at least {FEWEST_IMAGES} different images, and {len(self.samples)} can be used"
            )
        self._truth = None if selection.truth is None else selection.truth[usable]
        self.fitted = math.floor((1 - CHECK_SHARE) * len(self.samples))  # how many of the first
        ones = np.ones(len(self.samples), np.int64)
        self._record("center", ReplayedAnswers(classes[usable], ones, 1.0 * ones), speed)

    def tune(self, name: str, agreement: float) -> None:
        loaded = self._load(name)
        protocol, checked = loaded.models[0].protocol, self.samples[self.fitted :]
        assert protocol.full is not None
        traces = Traces.join(self._traces(loaded.models[0]))
        safe, full = traces.safe_thresholds(), traces.in_full()
        present = max(protocol.threshold, self._version.thresholds.get(name, 0))
        fitted = self.fitted
        threshold = fitting.fit_threshold(safe[:fitted], agreement, present)
        agreed = (traces.stopped(threshold).classes == full.classes)[fitted:]
        if refitted := fitting.falls_short(int(agreed.sum()), len(agreed), agreement):
            self._remark(f"Warning: {name} failed its check, so it was fitted again to all the images")
            fitted = len(safe)
            threshold = fitting.fit_threshold(safe, agreement, present)
        bound = fitting.lower_bound(int((safe[:fitted] <= threshold).sum()), fitted)
        fit = Fit(protocol.full, threshold, float(agreed.mean()), bound, refitted)

        stopped = traces.stopped(threshold)
        _, speed = self._run(self._load(name, threshold), checked)
        self._record(name, stopped, speed, fit)
        count = max(_FEWEST_TIMED, round(_TIMING_SECONDS * speed * stopped.work.sum() / full.work.sum()))
        self._record(protocol.full, full, self._run(self._load(protocol.full), checked[:count])[1])

    def quickest(self, level: str, agreement: float) -> Choice:
        """Choose the quickest protocol that was fitted to `level`, or agrees with it with confidence."""

        def suffices(each: ProtocolMeasurement) -> bool:
            agreed = int((self._classes[each.tta] == self._classes[level]).sum())
            own = level in (each.tta, each.fit and each.fit.full)
            return own or fitting.lower_bound(agreed, len(self.samples)) >= agreement

        best = max(filter(suffices, self.measurements.values()), key=lambda each: each.images_per_second)
        return Choice(level, best.tta, best.images_per_second / self.measurements[level].images_per_second)

    def _load(self, name: str, threshold: float | None = None) -> Loaded[VotingModel]:
        version = replace(self._version, thresholds={} if threshold is None else {name: threshold})
        return Loaded(self._engine, Classify(name), [version], self._files)

    def _traces(self, model: VotingModel) -> Iterator[Traces]:
        outcomes = trace(self._engine, model, map(Sample.read, self.samples))
        for sample, outcome in _with_progress(f"Tracing {model.method}", self.samples, outcomes):
            if isinstance(outcome, CnnregError):
                raise CnnregError(f"{model.method} failed on {sample.source}: {outcome}")
            yield outcome

    def _run(self, loaded: Loaded[VotingModel], samples: Sequence[Sample]) -> tuple[Ints, float]:
        """Each image's top class, or -1 where it can't be read; and images a second."""
        operation, classes = Classify(loaded.info.method, top=1), []
        operation.warm_up(self._engine, loaded.models[0])
        started = time.perf_counter()
        outcomes = loaded.outcomes(operation, map(Sample.read, samples))
        for sample, outcome in _with_progress(f"Timing {loaded.info.method}", samples, outcomes):
            if isinstance(outcome, InputError):
                self._remark(f"Skipping {sample.source}: {outcome}")
            elif isinstance(outcome, CnnregError):
                raise CnnregError(f"{loaded.info.method} failed on {sample.source}: {outcome}")
            classes.append(-1 if isinstance(outcome, CnnregError) else outcome.classes[0])
        return np.array(classes, np.int64), len(samples) / (time.perf_counter() - started)

    def _record(self, name: str, answers: ReplayedAnswers, speed: float, fit: Fit | None = None) -> None:
        top1 = None if self._truth is None else float((answers.classes == self._truth).mean())
        views, work = float(answers.views.mean()), float(answers.work.mean())
        self._classes[name] = answers.classes
        self.measurements[name] = ProtocolMeasurement(name, views, work, speed, top1, fit)


def _with_progress[Outcome](
    task: str, samples: Sequence[Sample], outcomes: Iterable[Outcome]
) -> Iterator[tuple[Sample, Outcome]]:
    return zip(tqdm(samples, task, leave=False, unit=" images", disable=None), outcomes, strict=True)
