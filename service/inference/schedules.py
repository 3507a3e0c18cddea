"""Stopping a protocol early: the order of its votes, their stages, and the lead that decides after each."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cnnreg.service.inference.batches import Mask
from cnnreg.service.inference.views import CANVAS, CORNER, MIRROR, SIZE, Ints

Reals = NDArray[np.float64]

# Crops that differ by this much are unlike: in their place, as a share of the image's sides; in the
# logarithm of their scale; and in mirroring, where plain and mirrored differ by one.
UNLIKE_PLACE, UNLIKE_SCALE, UNLIKE_MIRROR = 0.3, 0.5, 1.5
# A stage of several votes adds at most this share to the work so far. Finer ones would save little, and each
# is a trip to the device.
STAGE_GROWTH = 1 / 3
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
    due: list[Mask]  # for each pass, [.., votes]: those that the next stage casts


def order_whole_images(table: Ints, own_scale: int) -> list[int]:
    """The scale nearest the version's own, and then larger and smaller ones in turn, the cheapest first."""
    scales, mirrors = table[0, :, SIZE].min(axis=1).tolist(), table[0, :, MIRROR].tolist()
    first = min(range(len(scales)), key=lambda vote: (abs(scales[vote] - own_scale), mirrors[vote]))
    rest = sorted(set(range(len(scales))) - {first}, key=lambda vote: (scales[vote], -mirrors[vote]))
    larger = [vote for vote in rest if scales[vote] > scales[first]]
    turns = zip_longest(larger, rest[: len(rest) - len(larger)])
    return [first, *(vote for turn in turns for vote in turn if vote is not None)]


def order_crops(table: Ints) -> list[int]:
    """An order in which any first few crops stand for all, so that each is unlike those before it.

    This is kernel herding (Chen, Welling and Smola, 2010): each next crop is the one that brings the mean of
    those so far nearest to the mean of all.
    """
    places = (table[..., CORNER] + table[..., SIZE] / 2) / table[..., CANVAS] / UNLIKE_PLACE
    scales = np.log(table[..., CANVAS].min(axis=2, keepdims=True)) / UNLIKE_SCALE
    points = np.concatenate([places, scales, table[..., [MIRROR]] / UNLIKE_MIRROR], axis=2)
    likeness = np.exp(-np.square(points[:, :, None] - points[:, None]).sum(axis=3)).mean(axis=0)
    # Centred, the sum of its entries over a set of votes is their squared distance from the mean view.
    likeness += likeness.mean() - likeness.mean(axis=0) - likeness.mean(axis=1, keepdims=True)
    order, losses = list[int](), likeness.diagonal().copy()
    barred = table[0, :, MIRROR] == 1  # the first is the image as it is
    for _ in likeness:
        # Rounded, so that every machine breaks the ties between symmetrical crops alike.
        order.append(vote := int(np.where(barred, np.inf, losses.round(9)).argmin()))
        barred = np.isin(np.arange(len(losses)), order)
        losses += 2 * likeness[vote]
    return order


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
    done = [np.arange(total) < cast[:, [key]] for key, total in enumerate(totals)]
    due = [np.diff(each, axis=0, append=True) for each in done]
    return Schedule(cast, scales, doubts @ shares, (1 - cast / totals) @ shares, due)


def _stages(passes: Sequence[Votes]) -> Ints:
    """The pass that has had least work votes next. At the start, that is the cheapest."""
    turns = sorted(
        (sum(each.costs[:vote]), cost, place)
        for place, each in enumerate(passes)
        for vote, cost in enumerate(each.costs)
    )
    cast, stages, work, earlier = [0] * len(passes), list[list[int]](), 0.0, 0.0
    for _, cost, place in turns:
        if work + cost > (1 + STAGE_GROWTH) * earlier:
            stages.append(cast.copy())
            earlier = work
        cast[place], work = cast[place] + 1, work + cost
    return np.array([*stages, cast])
