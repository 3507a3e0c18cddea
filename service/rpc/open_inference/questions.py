"""What a front end asks of a worker and gets back, and the steps that every kind of answer shares."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cnnreg.errors import CnnregError, UsageError, listing
from cnnreg.service.rpc.open_inference.tensors import Array

# Formatting more classes than this would hold up other calls.
_CLASSES_ON_THE_LOOP = 1000


@dataclass(frozen=True)
class Question:
    reference: str
    input: str
    tensor: Array
    outputs: Mapping[str, int]  # name → how many best classes, or 0 for the tensor itself; none: the usual
    tta: str | None
    scales: tuple[int, ...]
    seconds_left: float | None


@dataclass(frozen=True)
class Answer:
    model: str
    version: str
    outputs: dict[str, Array]
    tta: str | None
    untrained: bool


def check_outputs(question: Question, names: Collection[str]) -> None:
    for name in question.outputs.keys() - set(names):
        raise UsageError(f"there is no output {name[:200]!r} for this input; there are {listing(names)}")


def raise_failures(outcomes: Sequence[object], advice: str = "") -> None:
    failures = {place: each for place, each in enumerate(outcomes) if isinstance(each, CnnregError)}
    if failures:
        (place, error), *others = failures.items()
        if len(outcomes) == 1:
            raise error
        also = f" (also failed: {listing(place for place, _ in others)})" if others else ""
        raise type(error)(f"image {place}: {error}{also}{advice if len(failures) < len(outcomes) else ''}")


async def best_classes(scores: Array, top: int, labels: Sequence[str]) -> Array:
    """The classification extension: `score:index:label`, best first, and empty for a row without scores."""

    def ranked() -> Array:
        table = np.full((len(scores), min(top, scores.shape[1])), "", object)
        for row, values in zip(table, scores.astype(np.float64), strict=True):
            if not np.isnan(values).any():
                least = np.partition(values, -len(row))[-len(row)]
                (best,) = (values >= least).nonzero()
                best = best[np.argsort(-values[best], kind="stable")[: len(row)]]
                row[:] = [f"{values[i]:f}:{i}" + (f":{labels[i]}" if labels else "") for i in best]
        return table

    many = len(scores) * max(top, 32) > _CLASSES_ON_THE_LOOP
    return await asyncio.to_thread(ranked) if many else ranked()
