"""Running a foreign graph on made-up pictures, to learn what its scores are and to check our rewrite."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from cnnreg.converters.importing.conventions import Conventions, Feed
from cnnreg.converters.importing.wrapping import LOWEST_LOGIT
from cnnreg.converters.runtime import Graph
from cnnreg.errors import InputError, UsageError, listing


class Trial(NamedTuple):
    pictures: NDArray[np.uint8]
    output: str  # the tensor that has the class scores
    scores: NDArray[Any]  # [pictures, classes]
    probabilities: bool  # else logits

    def is_reproduced_by(self, rewrite: Graph, tolerance: float) -> bool:
        """For one picture, and for several at once. `tolerance` is a share of the largest score."""
        expected, floor = self.scores, -np.inf
        if self.probabilities:
            floor = max(LOWEST_LOGIT, np.log(np.finfo(expected.dtype).tiny))
            with np.errstate(divide="ignore"):
                expected = np.log(expected, dtype=float).clip(floor)
        margin = tolerance * np.abs(expected).max()
        for count in (1, len(self.pictures)):
            logits = rewrite.run({"pixels": self.pictures[:count]})["logits"].clip(floor)
            if len(logits) != count or not np.allclose(logits, expected[:count], rtol=0, atol=margin):
                return False
        return True


def try_out(graph: Graph, feed: Feed, given: Conventions, classes: int | None) -> Trial:
    pictures = _pictures(feed.preprocessing.crop)
    outputs = _run(graph, feed, pictures)
    output = _choose_output(outputs, given.output, classes)
    return Trial(pictures, output, outputs[output], _are_probabilities(outputs[output], given.scores))


def _pictures(side: int) -> NDArray[np.uint8]:
    """From smooth to busy, so that a network tells them apart."""
    random = np.random.default_rng(0)
    patterns = (random.integers(0, 256, (cells, cells, 3), np.uint8) for cells in (2, 6, 24))
    return np.array([Image.fromarray(pattern).resize((side, side)) for pattern in patterns])


def _run(graph: Graph, feed: Feed, pictures: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """Each output that has a row of floats per image, as [pictures, values]."""
    batches = (feed.prepare(picture[None]).repeat(feed.batch, axis=0) for picture in pictures)
    runs = [graph.run({feed.tensor.name: batch}) for batch in batches]
    return {
        name: np.stack([run[name].reshape(feed.batch, -1)[0] for run in runs])
        for name, first in runs[0].items()
        if first.dtype.kind == "f" and first.size == feed.batch * _row_length(first.shape, feed.batch)
    }


def _row_length(shape: tuple[int, ...], batch: int) -> int:
    return max(shape[1:] if shape[:1] == (batch,) else shape, default=1)


def _choose_output(outputs: dict[str, NDArray[Any]], wanted: str | None, classes: int | None) -> str:
    sizes = {name: scores.shape[1] for name, scores in outputs.items() if scores.shape[1] > 1}
    if not sizes:
        raise InputError(
            "the model is not a classifier: no output has a score for each of two or more classes"
        )
    offered = listing(f"{name!r} ({size} scores)" for name, size in sizes.items())
    if wanted and wanted not in sizes:
        raise UsageError(f"the model has no scores named {wanted!r}; it gives {offered}")
    fitting = [name for name, size in sizes.items() if classes in (None, size) and wanted in (None, name)]
    if not fitting:
        raise UsageError(
            f"there are {classes} labels, but the model gives {offered}: give one for each score"
        )
    if len(fitting) > 1:
        raise UsageError(f"the model gives {offered}: choose one with --output-tensor")
    return fitting[0]


def _are_probabilities(scores: NDArray[Any], said: str | None) -> bool:
    if not np.isfinite(scores).all():
        raise InputError("the model's scores are not finite: check --range, --mean and --std")
    fractions = scores.min() >= 0 and scores.max() <= 1.001
    if fractions and not np.allclose(scores.sum(axis=1, dtype=float), 1, atol=0.01):
        if said is None:
            raise UsageError(
                "the scores lie in [0, 1] but don't add up to 1: give --scores logits|probabilities"
            )
        return said == "probabilities"
    evident = "probabilities" if fractions else "logits"
    if said not in (None, evident):
        raise UsageError(f"the model's scores are {evident}, not {said}: leave out --scores")
    return bool(fractions)
