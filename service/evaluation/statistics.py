"""How much of a measured accuracy, or of a difference between two, could be chance."""

import math
from collections.abc import Sequence
from statistics import fmean

Interval = tuple[float, float]

_Z = 1.959964  # 95%


def interval(right: float, count: float) -> Interval:
    """Wilson's 95% interval, which holds up for few images and near 0 or 100%."""
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, middle - reach), min(1.0, middle + reach)


def mean_interval(rights: Sequence[int], counts: Sequence[int]) -> Interval:
    """A 95% interval for the unweighted mean of several shares, such as the classes' recalls.

    It spans two estimates. Adding up the shares' own Wilson reaches in quadrature suits a few classes of
    unequal sizes, and Wilson's interval for the effective count of images suits many tiny classes.
    """
    shares = [right / count for right, count in zip(rights, counts, strict=True)]
    lows, highs = zip(*map(interval, rights, counts, strict=True), strict=True)
    mean, effective = fmean(shares), len(counts) ** 2 / math.fsum(1 / count for count in counts)
    low, high = interval(mean * effective, effective)
    below, above = (math.dist(shares, ends) / len(shares) for ends in (lows, highs))
    return min(low, mean - below), max(high, mean + above)


def difference_interval(fixed: int, broke: int, count: int) -> Interval:
    """Agresti and Min's 95% interval for the gain in accuracy, from paired answers."""
    gain, total = fixed - broke, count + 2
    reach = _Z * math.sqrt(fixed + broke + 1 - gain**2 / total)
    return max(-1.0, (gain - reach) / total), min(1.0, (gain + reach) / total)


def balanced_noise(fixed: Sequence[int], broke: Sequence[int], counts: Sequence[int]) -> float:
    """The change in balanced accuracy that equally good methods stay within 95% of the time.

    As in McNemar's test, each changed answer might as well have gone the other way. The counts are by class.
    """
    variance = math.fsum((up + down) / count**2 for up, down, count in zip(fixed, broke, counts, strict=True))
    return _Z * math.sqrt(variance) / len(counts)


def p_value(fixed: int, broke: int) -> float:
    """McNemar's exact test: the chance of so uneven a split, were both methods equally good."""
    return min(1.0, 2 * binomial_tail(max(fixed, broke), fixed + broke, 0.5))


def binomial_tail(least: int, trials: int, chance: float) -> float:
    """The chance of `least` successes or more, where 0 < `chance` < 1."""
    orders, success, failure = math.lgamma(trials + 1), math.log(chance), math.log1p(-chance)
    return math.fsum(
        math.exp(
            orders - math.lgamma(k + 1) - math.lgamma(trials - k + 1) + k * success + (trials - k) * failure
        )
        for k in range(least, trials + 1)
    )
