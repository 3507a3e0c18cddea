"""How much of a measured accuracy, or of a difference between two, could be chance."""

import math

_Z = 1.959964  # 95%


def interval(right: int, count: int) -> tuple[float, float]:
    """Wilson's 95% interval, which holds up for few images and near 0 or 100%."""
    middle = (right + _Z**2 / 2) / (count + _Z**2)
    reach = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    return max(0.0, middle - reach), min(1.0, middle + reach)


def p_value(fixed: int, broke: int) -> float:
    """McNemar's exact test: the chance of so uneven a split, were both methods equally good."""
    changed = fixed + broke
    log_share = math.lgamma(changed + 1) - changed * math.log(2)
    tail = math.fsum(
        math.exp(log_share - math.lgamma(k + 1) - math.lgamma(changed - k + 1))
        for k in range(min(fixed, broke) + 1)
    )
    return min(1.0, 2 * tail)
