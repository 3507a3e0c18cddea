"""Stopping a protocol early: the order of its votes, their stages, and the lead that decides after each."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnreg.service.inference.views import CANVAS, CORNER, MIRROR, SIZE, Ints

Reals = NDArray[np.float64]

# Views that differ by this much are unlike: in their place, as a share of the image's sides; in the
# logarithm of their scale; and in mirroring, where plain and mirrored differ by one.
UNLIKE_PLACE, UNLIKE_SCALE, UNLIKE_MIRROR = 0.3, 0.5, 1.5
# A stage ends once the work has grown by this factor. Finer ones save little, and each is a trip to a GPU.
STAGE_GROWTH = 4 / 3
# The doubt about a pass that has not begun, where that about a pass with one vote cast is 1.
UNHEARD_DOUBT = 1.8


class Votes(NamedTuple):
    """One model's pass, as far as a schedule needs to know it."""

    share: float  # of the answer; the shares of all passes sum to 1
    costs: tuple[float, ...]  # of each vote, in their order


class Schedule(NamedTuple):
    """Each array has a row for the start, and then one for the end of each stage."""

    cast: Ints  # [.., passes]: how many votes
    scales: Reals  # [.., passes]: what turns a pass's weighted votes into its part of the estimate
    doubts: Reals  # the estimate decides if its lead is more than the threshold times this
    uncast: Reals  # the weight of the votes that remain


def unlike_first(table: Ints) -> Ints:
    """An order for the votes of a view table in which any first few stand for all, at little cost.

    This is kernel herding (Chen, Welling and Smola, 2010), weighted by cost: each next vote is the one that
    gives the least product of the work so far and the distance between the mean views of the few and of all.
    """
    places = (table[..., CORNER] + table[..., SIZE] / 2) / table[..., CANVAS] / UNLIKE_PLACE
    scales = np.log(table[..., CANVAS].min(axis=2, keepdims=True)) / UNLIKE_SCALE
    points = np.concatenate([places, scales, table[..., [MIRROR]] / UNLIKE_MIRROR], axis=2)
    likeness = np.exp(-np.square(points[:, :, None] - points[:, None]).sum(axis=3)).mean(axis=0)
    # Centred, the sum of its entries over a set of votes is their squared distance from the mean view.
    likeness += likeness.mean() - likeness.mean(axis=0) - likeness.mean(axis=1, keepdims=True)
    costs, order = areas(table), list[int]()
    while len(order) < len(costs):
        distances = (
            likeness[np.ix_(order, order)].sum() + 2 * likeness[order].sum(axis=0) + likeness.diagonal()
        )
        # Rounded, so that every machine breaks the ties between symmetrical views alike.
        losses = (distances * (costs[order].sum() + costs) / costs.sum()).round(9)
        losses[order] = np.inf
        order.append(int(losses.argmin()))
    return np.array(order)


def areas(table: Ints) -> Reals:
    """Each vote's mean number of pixels, over a view table's images."""
    return np.asarray(table[..., SIZE].prod(axis=2).mean(axis=0))


@lru_cache(maxsize=256)
def schedule(passes: tuple[Votes, ...], checkpoints: tuple[int, ...] = ()) -> Schedule:
    """Stages for these passes. `checkpoints` are counts of votes that end the stages of a lone pass."""
    totals, shares = np.array([len(each.costs) for each in passes]), np.array([each.share for each in passes])
    lone = checkpoints and len(passes) == 1
    cast = np.array([0, *checkpoints, *totals])[:, None] if lone else _stages(passes)
    begun, divisors = cast > 0, cast.clip(min=1)
    scales = begun * totals / divisors / (begun @ shares).clip(min=shares.min())[:, None]
    # A mean's error falls with the root of its count, and vanishes as the votes run out.
    doubts = np.where(begun, (totals - cast) / (totals - 1).clip(min=1) / np.sqrt(divisors), UNHEARD_DOUBT)
    return Schedule(cast, scales, doubts @ shares, (1 - cast / totals) @ shares)


def _stages(passes: Sequence[Votes]) -> Ints:
    """The pass that has had least work votes next. At the start, that is the cheapest."""
    turns = sorted(
        (sum(each.costs[:vote]), cost, place)
        for place, each in enumerate(passes)
        for vote, cost in enumerate(each.costs)
    )
    cast, stages, work, last = [0] * len(passes), [[0] * len(passes)], 0.0, 0.0
    for count, (_, cost, place) in enumerate(turns, 1):
        cast[place], work = cast[place] + 1, work + cost
        if work >= STAGE_GROWTH * last or count == len(turns):
            stages.append(cast.copy())
            last = work
    return np.array(stages)
