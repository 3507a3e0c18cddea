"""What measuring yields. Accuracies are shares from 0 to 1."""

from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import NDArray

from cnnreg.datasets import Sample
from cnnreg.registry import Version


class Result(msgspec.Struct, frozen=True, kw_only=True):
    """One protocol's figures, as printed and as attached to the version."""

    model: str
    data: str
    tta: str
    scales: tuple[int, ...]  # where the user chose them
    images: int
    top1: float
    top1_interval: tuple[float, float]
    top5: float
    top5_interval: tuple[float, float]
    views: float  # for each image, on average
    images_per_second: float
    device: str
    fixed: int  # top-1 answers against `center`'s
    broke: int
    p_value: float
    trained_on: int  # images left out for this reason
    unreadable: int


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """Two versions' top-1 answers to the same images, none of which either was trained on."""

    candidate: str
    current: str
    tta: str
    images: int
    candidate_top1: float
    current_top1: float
    fixed: int  # by the candidate
    broke: int
    p_value: float
    trained_on: int
    unreadable: int


@dataclass(frozen=True)
class Answers:
    """A row for each image."""

    guesses: NDArray[np.intp]  # the best five classes, best first
    confidence: NDArray[np.float32]  # the probability of the first
    views: NDArray[np.intp]
    images_per_second: float

    def take(self, rows: NDArray[np.bool_]) -> Answers:
        return Answers(self.guesses[rows], self.confidence[rows], self.views[rows], self.images_per_second)

    def right(self, classes: NDArray[np.intp], top: int = 1) -> NDArray[np.bool_]:
        return np.asarray((self.guesses[:, :top] == classes[:, None]).any(1))


@dataclass(frozen=True)
class Evaluation:
    versions: tuple[Version, ...]
    samples: list[Sample]  # those that count
    classes: NDArray[np.intp]
    results: list[Result]  # `center` first
    answers: list[Answers]  # one for each result
