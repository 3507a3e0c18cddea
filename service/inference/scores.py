"""Arithmetic on scores."""

from collections.abc import Callable

import numpy as np

from cnnreg.errors import CnnregError
from cnnreg.registry.manifest import Activation
from cnnreg.service.inference.batches import Array, Floats
from cnnreg.service.inference.views import Ints

NOT_FINITE = "the model's scores are not finite; its weights may be damaged or overflow here"
# Up to this many, taking the maximum again and again is quicker than a sort.
_FEW_CLASSES = 32


class NotFiniteError(CnnregError):
    """The model failed on this image, and will again."""


def check_finite(values: Floats) -> None:
    if not np.isfinite(values).all():
        raise NotFiniteError(NOT_FINITE)


def softmax(logits: Floats, axis: int = 0) -> Floats:
    """Logits that are NaN or infinitely high give NaN."""
    with np.errstate(invalid="ignore"):
        powers: Floats = logits - logits.max(axis, keepdims=True)
    np.exp(powers, out=powers)
    powers /= powers.sum(axis, keepdims=True)
    return powers


def sigmoid(logits: Floats, axis: int = 0) -> Floats:
    """Each class's own probability. As in a softmax, one logit that is NaN makes all NaN."""
    with np.errstate(over="ignore"):
        scores: Floats = 1 / (1 + np.exp(-logits))
    return scores + 0 * scores.sum(axis, keepdims=True)


Scorer = Callable[[Floats, int], Floats]  # from logits, and the axis of their classes
ACTIVATIONS: dict[Activation, Scorer] = {"softmax": softmax, "sigmoid": sigmoid}


def best_classes(scores: Array, top: int) -> tuple[Ints, Array]:
    """Each row's `top` classes and their scores, best first; of equals, the lower index.

    It works in `scores`, and then restores them. None may be minus infinity, which marks a class as taken.
    """
    top, rows = min(top, scores.shape[1]), np.arange(len(scores))
    if top > _FEW_CLASSES:
        classes = np.argsort(-scores, axis=1, kind="stable")[:, :top]
        return classes, scores[rows[:, None], classes]
    classes, best = np.empty((top, len(rows)), np.int64), np.empty((top, len(rows)), scores.dtype)
    for rank in range(top):
        taken = rows, scores.argmax(axis=1, out=classes[rank])
        best[rank], scores[taken] = scores[taken], -np.inf
    scores[rows, classes] = best
    return classes.T, best.T
