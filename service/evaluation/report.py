"""An evaluation as one page: accuracy against cost, the commonest confusions, the worst mistakes."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from PIL import Image

from cnnreg.datasets import Sample
from cnnreg.images import read_image
from cnnreg.pages import figure_uri, image_uri, write_page
from cnnreg.service.evaluation.results import Answers, Evaluation, Result

_CONFUSIONS = 12
_MISTAKES = 24
_THUMBNAIL = 192


class _Confusion(NamedTuple):
    truth: str
    guess: str
    times: int
    out_of: int


class _Mistake(NamedTuple):
    thumbnail: str
    file: str
    truth: str
    guess: str
    confidence: float


def write_report(evaluation: Evaluation, path: Path) -> None:
    results = evaluation.results
    best, answers = max(zip(results, evaluation.answers, strict=True), key=lambda pair: pair[0].top1)
    write_page(
        path,
        Path(__file__).with_name("report.html"),
        results=results,
        best=best,
        chart=figure_uri(_accuracy_against_cost(results)),
        confusions=_confusions(evaluation, answers),
        mistakes=_mistakes(evaluation, answers),
    )


def _accuracy_against_cost(results: Sequence[Result]) -> Figure:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    costs = [1000 / result.images_per_second for result in results]
    for result, cost, marker in zip(results, costs, "osD^vPX<>*", strict=False):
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


def _confusions(evaluation: Evaluation, answers: Answers) -> list[_Confusion]:
    labels, classes = evaluation.versions[0].manifest.labels, evaluation.classes
    wrong, sizes = ~answers.right(classes), np.bincount(classes)
    pairs = Counter(zip(classes[wrong].tolist(), answers.guesses[wrong, 0].tolist(), strict=True))
    return [
        _Confusion(labels[truth], labels[guess], times, int(sizes[truth]))
        for (truth, guess), times in pairs.most_common(_CONFUSIONS)
    ]


def _mistakes(evaluation: Evaluation, answers: Answers) -> list[_Mistake]:
    """The wrong answers given with most confidence."""
    labels, classes = evaluation.versions[0].manifest.labels, evaluation.classes
    (wrong,) = (~answers.right(classes)).nonzero()
    return [
        _Mistake(
            _thumbnail(evaluation.samples[row]),
            Path(evaluation.samples[row].source).name,  # a page gets passed on, so it names no folders
            labels[classes[row]],
            labels[answers.guesses[row, 0]],
            float(answers.confidence[row]),
        )
        for row in wrong[np.argsort(-answers.confidence[wrong], kind="stable")[:_MISTAKES]]
    ]


def _thumbnail(sample: Sample) -> str:
    picture = read_image(sample.read(), _THUMBNAIL)
    zoom = _THUMBNAIL / max(picture.width, picture.height)
    width, height = (max(1, round(side * zoom)) for side in (picture.width, picture.height))
    return image_uri(Image.fromarray(picture.resized(width, height)))
