"""The least threshold that keeps a stated share of answers, with confidence."""

import math
from itertools import takewhile

import numpy as np

from cnnreg.service.evaluation.statistics import binomial_tail
from cnnreg.service.inference.schedules import Reals

CONFIDENCE = 0.95


def images_needed(agreement: float) -> int:
    """The fewest images that can show this agreement with confidence, which they do if all agree."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(agreement))


def fit_threshold(safe_thresholds: Reals, agreement: float, usual: float) -> float:
    """An upper tolerance limit (Wilks, 1941) of the images' own safe thresholds.

    With too few images for one, it is the highest of them, but not below the `usual` threshold.
    """
    count, ranked = len(safe_thresholds), np.sort(safe_thresholds)[::-1]
    bearable = takewhile(lambda missed: _shows(count - missed, count, agreement), range(count))
    missed = max(bearable, default=None)
    threshold = max(ranked[0], usual) if missed is None else ranked[missed]
    return math.ceil(round(threshold * 1000, 6)) / 1000


def lower_bound(agreed: int, count: int) -> float:
    """Clopper and Pearson's one-sided bound on the share that agrees."""
    low, high = 0.0, 1.0
    while high - low > 1e-6:
        middle = (low + high) / 2
        low, high = (middle, high) if _shows(agreed, count, middle) else (low, middle)
    return low


def falls_short(agreed: int, count: int, agreement: float) -> bool:
    """Whether so many disagree that chance can't explain it."""
    return _shows(count - agreed, count, 1 - agreement)


def _shows(successes: int, count: int, share: float) -> bool:
    """Whether, with confidence, the true share of successes is above this one."""
    return binomial_tail(successes, count, share) <= 1 - CONFIDENCE
