"""An evaluation, or a comparison of two versions, as one page."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from cnnreg.datasets import Sample
from cnnreg.datasets.classes import class_key
from cnnreg.pages import figure_uri, thumbnail_uri, write_page
from cnnreg.service.evaluation.gate import Comparison, Pairing
from cnnreg.service.evaluation.measuring import Evaluation, Result
from cnnreg.service.evaluation.trials import Answers, Mask

_CLASSES = 25  # a page shows all classes up to this many, and otherwise this many of the worst
_CONFUSIONS = 12
_MISTAKES = 24
_DIFFERENCES = 60  # of each kind


class _Confusion(NamedTuple):
    truth: str
    guess: str
    times: int
    out_of: int


class _Answer(NamedTuple):
    label: str
    confidence: float
    right: bool


class _Example(NamedTuple):
    thumbnail: str
    file: str
    truth: str
    answers: list[_Answer]  # by model


class _Gallery(NamedTuple):
    examples: list[_Example]
    out_of: int


# A model's answers, and its labels.
_Model = tuple[Answers, Sequence[str]]


def write_report(evaluation: Evaluation, path: Path) -> None:
    best, answers = evaluation.best
    model = answers, evaluation.versions[0].manifest.labels
    whole = len(best.classes) <= _CLASSES
    write_page(
        path,
        Path(__file__).with_name("report.html"),
        results=evaluation.results,
        best=best,
        chart=figure_uri(_accuracy_against_cost(evaluation.results)),
        classes=best.classes if whole else best.worst(_CLASSES),
        matrix=best.matrix() if whole else None,
        confusions=_confusions(best),
        mistakes=_gallery(evaluation.samples, [model], ~answers.right(), _MISTAKES).examples,
    )


def write_comparison(pairing: Pairing, comparison: Comparison, path: Path) -> None:
    before, after = pairing.trial.answers
    models = [(before, pairing.current.manifest.labels), (after, pairing.candidate.manifest.labels)]
    fixed, broke = after.changes_from(before)
    old, new = (np.array([*map(class_key, labels)])[answers.guesses[:, 0]] for answers, labels in models)
    both_wrong = ~before.right() & ~after.right() & (old != new)
    kinds = {"Broke": broke, "Fixed": fixed, "Wrong in different ways": both_wrong}
    write_page(
        path,
        Path(__file__).with_name("comparison.html"),
        found=comparison,
        classes=comparison.worst(_CLASSES),
        galleries={
            title: _gallery(pairing.trial.samples, models, rows, _DIFFERENCES)
            for title, rows in kinds.items()
        },
    )


def _accuracy_against_cost(results: Sequence[Result]) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    costs = [1000 / result.images_per_second for result in results]
    for result, cost, marker in zip(results, costs, cycle("osD^vPX<>*"), strict=False):
        reach = np.abs(np.subtract(result.top1_interval, result.top1))[:, None]
        axes.errorbar(cost, result.top1, reach, marker=marker, markersize=7, capsize=4, label=result.tta)
    axes.set(xscale="log", xlim=(min(costs) / 2, max(costs) * 2))
    axes.set(xlabel="milliseconds an image", ylabel="top-1 accuracy")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e2e6ec")
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def _confusions(result: Result) -> list[_Confusion]:
    classes = {each.index: each for each in result.classes}
    wrong = [
        _Confusion(classes[truth].label, classes[guess].label, times, classes[truth].images)
        for truth, guess, times in result.confusion
        if truth != guess
    ]
    return sorted(wrong, key=lambda each: -each.times)[:_CONFUSIONS]


def _gallery(samples: Sequence[Sample], models: Sequence[_Model], among: Mask, most: int) -> _Gallery:
    """Of some images, those on which the last model is most confident."""
    (rows,), (last, labels) = among.nonzero(), models[-1]
    examples = [
        _Example(
            thumbnail_uri(samples[row].read()),
            Path(samples[row].source).name,  # a page gets passed on, so it names no folders
            labels[last.truth[row]],
            [_answer(model, row) for model in models],
        )
        for row in rows[np.argsort(-last.confidence[rows], kind="stable")[:most]]
    ]
    return _Gallery(examples, len(rows))


def _answer(model: _Model, row: int) -> _Answer:
    answers, labels = model
    guess = answers.guesses[row, 0]
    return _Answer(labels[guess], float(answers.confidence[row]), guess == answers.truth[row])
