"""Running a foreign graph on made-up pictures, to learn what its scores are and to check our rewrite."""

from typing import Any, Literal, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from PIL import Image

from cnnreg.converters.importing.conventions import Conventions, InputConversion
from cnnreg.converters.importing.heads import closing_activation
from cnnreg.converters.runtime import CpuSession
from cnnreg.errors import InputError, UsageError, listing
from cnnreg.registry.manifest import Activation

# Clamping the logarithm, not the probability, needs no constant too small for half precision.
LOWEST_LOGIT = -80.0

Kind = Literal["logits", "probabilities", "features"]


class TrialRun(NamedTuple):
    """What a model gave for some pictures, and what that means."""

    pictures: NDArray[np.uint8]
    output: str  # the tensor that has the scores
    scores: NDArray[Any]  # [pictures, values]
    kind: Kind
    sigmoid: bool = False  # whether each score stands alone

    @property
    def binary(self) -> bool:
        """Whether one score stands for two classes, as the probability of the second."""
        return self.sigmoid and self.scores.shape[1] == 1

    @property
    def classes(self) -> int:
        return 0 if self.kind == "features" else 2 if self.binary else int(self.scores.shape[1])

    @property
    def activation(self) -> Activation:
        return "sigmoid" if self.sigmoid and not self.binary else "softmax"

    def is_reproduced_by(self, rewrite: CpuSession, tolerance: float) -> bool:
        """For one picture, and for several at once. `tolerance` is a share of the largest score."""
        name, expected = "features" if self.kind == "features" else "logits", self.scores
        if self.kind == "probabilities" and not self.sigmoid:
            with np.errstate(divide="ignore"):
                expected = np.log(expected, dtype=float).clip(self._lowest_logarithm)
        margin = tolerance * np.abs(expected).max()
        for count in (1, len(self.pictures)):
            found = rewrite.run({"pixels": self.pictures[:count]})[name]
            if len(found) != count or not np.allclose(self._as_given(found), expected[:count], 0, margin):
                return False
        return True

    @property
    def _lowest_logarithm(self) -> float:
        return max(LOWEST_LOGIT, float(np.log(np.finfo(self.scores.dtype).tiny)))

    def _as_given(self, found: NDArray[Any]) -> NDArray[Any]:
        """A rewrite's output in the model's own terms, but for a softmax as logarithms."""
        found = np.diff(found) if self.binary else found
        if self.kind != "probabilities":
            return found
        return np.exp(-np.logaddexp(0, -found)) if self.sigmoid else found.clip(self._lowest_logarithm)


def try_out(
    graph: CpuSession, model: onnx.ModelProto, feed: InputConversion, given: Conventions, classes: int | None
) -> TrialRun:
    """Run `graph`, which is `model` loaded, and find its scores among its outputs."""
    pictures = made_up_pictures(*feed.preprocessing.crop_size)
    outputs = _run(graph, feed, pictures)
    name = _choose_output(outputs, given.output, classes)
    closing = closing_activation(
        next(each for each in ir.from_proto(model).graph.outputs if each.name == name)
    )
    kind, sigmoid = _meaning(outputs[name], closing.op_type if closing else None, given)
    return TrialRun(pictures, name, outputs[name], kind, sigmoid)


def made_up_pictures(height: int, width: int) -> NDArray[np.uint8]:
    """From smooth to busy, so that a network tells them apart."""
    random = np.random.default_rng(0)
    patterns = (random.integers(0, 256, (cells, cells, 3), np.uint8) for cells in (2, 6, 24))
    return np.array([Image.fromarray(pattern).resize((width, height)) for pattern in patterns])


def _run(graph: CpuSession, feed: InputConversion, pictures: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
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
    sizes = {name: scores.shape[1] for name, scores in outputs.items()}
    if not sizes:
        raise InputError("the model is not a classifier: no output has a row of scores for each image")
    offered = listing(f"{name!r} ({size} scores)" for name, size in sizes.items())
    if wanted and wanted not in sizes:
        raise UsageError(f"the model has no scores named {wanted!r}; it gives {offered}")
    named = [name for name in sizes if wanted in (None, name)]
    fitting = [name for name in named if sizes[name] > 1 and classes in (None, sizes[name])]
    fitting = fitting or [name for name in named if sizes[name] == 1 and classes in (None, 2)]
    if not fitting:
        raise UsageError(
            f"there are {classes} labels, but the model gives {offered}: give one for each score"
        )
    if len(fitting) > 1:
        raise UsageError(f"the model gives {offered}: choose one with --output-tensor")
    return fitting[0]


def _meaning(scores: NDArray[Any], closing: str | None, given: Conventions) -> tuple[Kind, bool]:
    """The kind of the scores, and whether each stands alone. `closing` is the graph's last activation."""
    if not np.isfinite(scores).all():
        raise InputError("the model's scores are not finite: check --range, --mean and --std")
    alone = scores.shape[1] == 1
    fractions = scores.min() >= 0 and scores.max() <= 1.001
    shares = fractions and not alone and np.allclose(scores.sum(axis=1, dtype=float), 1, atol=0.01)
    if closing == "Softmax" and not shares:
        raise InputError("the model ends in a Softmax that isn't over two or more classes: export it without")
    evident: Kind | None = "probabilities" if closing or shares else None if fractions else "logits"
    kind = evident or given.scores
    if kind is None:
        raise UsageError("the scores lie in [0, 1] but don't add up to 1: give --scores logits|probabilities")
    if given.scores not in (None, kind):
        raise UsageError(f"the model's scores are {kind}, not {given.scores}: leave out --scores")
    if kind == "logits":
        return kind, alone or given.activation == "sigmoid"
    activation = "softmax" if shares and closing != "Sigmoid" else "sigmoid"
    if given.activation not in (None, activation):
        raise UsageError(f"the model applies a {activation} itself: leave out --activation")
    return kind, activation == "sigmoid"
