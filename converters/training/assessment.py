"""What is learnt about a trained model from images that it was not trained on.

That is its accuracy, the temperature of its probabilities, and how far away an image counts as unfamiliar.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from cnnreg.converters.networks import Network
from cnnreg.converters.training.calibration import fit_temperature
from cnnreg.converters.training.examples import Examples, Positions
from cnnreg.converters.training.features import FeatureSet, network_features, pooled
from cnnreg.converters.training.frozen import fit_output
from cnnreg.converters.training.loop import Trainer
from cnnreg.converters.training.unfamiliarity import Detector, Distance
from cnnreg.converters.training.world import World
from cnnreg.service.evaluation.metrics import balanced_accuracy, by_class
from cnnreg.service.evaluation.statistics import interval

FOLDS = 5
_ENOUGH_IMAGES = 10_000  # to fit a temperature or a covariance to


class _Outputs(NamedTuple):
    """A model's outputs for images that it was not trained on."""

    classes: Tensor
    logits: Tensor
    distances: Tensor


@dataclass(frozen=True)
class Assessment:
    """A trained model's answers to images that were new to it, and what was fitted to those."""

    truth: NDArray[np.int64]
    answers: NDArray[np.int64]  # each by a model that neither learnt from its image nor was chosen by it
    cross_validated: int  # how many of them are training images
    temperature: float
    detector: Detector

    def record(self, labels: Sequence[str]) -> dict[str, Any]:
        right, count = int((self.truth == self.answers).sum()), len(self.truth)
        return {
            "accuracy": right / count,
            "accuracy_interval": interval(right, count),
            "measured_on": count,
            "cross_validated": self.cross_validated,
            "temperature": self.temperature,
            **msgspec.structs.asdict(by_class(self.truth, self.answers, labels)),
        }


def assess_network(
    network: Network, trainer: Trainer, training: Examples, held_out: Examples, empty: Examples
) -> Assessment:
    """Assess a network whose layers have all been trained, so that only the held-out images are new to it."""
    world, (_, top) = World(trainer.world.device), network.split()
    known = network_features(network, training.take(_some_of_each(training.classes)), world, pooled)
    distance, width = Distance.fit(known.values, known.classes), known.values.shape[1]
    some = held_out.take(np.random.default_rng(0).permutation(len(held_out))[:_ENOUGH_IMAGES])
    both = network_features(network, some, world, lambda x: torch.cat([pooled(x), top(x)], 1))
    outputs = _Outputs(both.classes, both.values[:, width:], distance(both.values[:, :width]))
    nothing = network_features(network, empty, world, pooled).values
    return _assess(trainer, held_out.classes, partial(Detector.fit, distance, known.values, nothing), outputs)


def assess_output(
    trainer: Trainer,
    blank: nn.Sequential,
    training: FeatureSet,
    held_out: FeatureSet,
    empty: FeatureSet,
    folds: NDArray[np.intp],
) -> Assessment:
    """Assess an output layer that started as `blank`. Images that have a fold are cross-validated."""

    def other_models() -> Iterator[_Outputs]:
        for fold in np.unique(folds[folds >= 0]):
            rest, own = (training.take(np.flatnonzero(rows)) for rows in (folds != fold, folds == fold))
            top, alone = copy.deepcopy(blank), World(torch.device("cpu"))
            fit_output(top, rest, held_out, trainer.recipe, trainer.seed, alone)
            yield _outputs(top, Distance.fit(*_known(rest)), own)

    known, classes = _known(training)
    distance = Distance.fit(known, classes)
    detector = partial(Detector.fit, distance, known, pooled(empty.values))
    outputs = _outputs(trainer.model, distance, held_out)
    return _assess(trainer, held_out.classes.numpy(), detector, outputs, *other_models())


def assign_folds(examples: Examples) -> NDArray[np.intp]:
    """A fold for each image, dealt out class by class. Identical files share one.

    A class's only image has −1, since a model trained without it would lack the class.
    """
    _, firsts, copies = np.unique(examples.digests, return_index=True, return_inverse=True)
    classes = examples.classes[firsts]
    return np.where(np.bincount(classes)[classes] > 1, _deal(classes), -1)[copies]


def unbiased_answers(by_epoch: Sequence[NDArray[np.int64]], truth: NDArray[np.int64]) -> NDArray[np.int64]:
    """Each fold's answers in the epoch that the other folds would have chosen.

    The best of many epochs is partly the luckiest, so its own figure on the images that chose it runs high.
    """
    answers, folds = by_epoch[-1].copy(), _deal(truth)
    for fold in range(FOLDS):
        if (others := folds != fold).any():
            scores = [balanced_accuracy(truth[others], (each == truth)[others]) for each in by_epoch]
            chosen = max(reversed(range(len(scores))), key=scores.__getitem__)
            answers[~others] = by_epoch[chosen][~others]
    return answers


def _deal(classes: NDArray[np.int64]) -> NDArray[np.intp]:
    """Each image's fold, with every class spread evenly over them."""
    return np.argsort(np.argsort(classes, kind="stable")) % FOLDS


def _assess(
    trainer: Trainer,
    truth: NDArray[np.int64],
    detector: Callable[[Tensor], Detector],
    held_out: _Outputs,
    *folds: _Outputs,
) -> Assessment:
    answers = unbiased_answers([each.numpy() for each in trainer.answers.values()], truth)
    classes, logits, distances = map(torch.cat, zip(held_out, *folds, strict=True))
    more = slice(len(held_out.classes), None)
    return Assessment(
        truth=np.concatenate([truth, classes[more]]),
        answers=np.concatenate([answers, logits[more].argmax(1)]),
        cross_validated=len(classes[more]),
        temperature=fit_temperature(logits, classes),
        detector=detector(distances),
    )


@torch.no_grad()
def _outputs(top: nn.Module, distance: Distance, features: FeatureSet) -> _Outputs:
    return _Outputs(features.classes, top(features.values), distance(pooled(features.values)))


def _known(training: FeatureSet) -> tuple[Tensor, Tensor]:
    """The features and classes of enough training images."""
    some = training.take(_some_of_each(training.classes.numpy()))
    return pooled(some.values), some.classes


def _some_of_each(classes: NDArray[np.int64]) -> Positions:
    """About `_ENOUGH_IMAGES` positions at most, with an equal allowance for each class."""
    shuffled = np.random.default_rng(0).permutation(len(classes))
    order, sizes = shuffled[np.argsort(classes[shuffled], kind="stable")], np.bincount(classes)
    places = np.arange(len(order)) - (sizes.cumsum() - sizes).repeat(sizes)
    return np.sort(order[places <= _ENOUGH_IMAGES // len(sizes)])
