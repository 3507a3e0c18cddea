"""Rounding a layer's weights so that its output changes little.

Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which saturate unless weights stay within
±64. Plain rounding to so few levels causes most of a network's error. So weights are rounded in turn, and
those still to come make up for the error so far, as far as their inputs are correlated (GPTQ's idea).
"""

from typing import NamedTuple

import numpy as np

from cnnreg.converters.quantization.statistics import Floats, Moments

LARGEST_WEIGHT = 64
# Correlations from a hundred images are rough, so they are trusted only in part.
_DAMPING = 0.1
_SMALLEST_STEP = 1e-12


class Rounded(NamedTuple):
    weights: Floats  # whole multiples of their row's step
    steps: Floats  # one per output channel
    drift: Floats  # by how much each output channel's mean has moved; the bias takes that back


def round_weights(weights: Floats, inputs: Moments, least_steps: Floats | float = 0) -> Rounded:
    """`weights` are [outputs, inputs per group, y, x]."""
    outputs, channels, *kernel = weights.shape
    groups = len(inputs.mean) // channels
    steps = np.maximum(np.abs(weights).max(axis=(1, 2, 3)) / LARGEST_WEIGHT, _SMALLEST_STEP)
    steps = np.maximum(steps, least_steps, dtype=np.float32)
    by_output = steps[:, None, None, None]
    covariance = inputs.covariance
    if covariance is None:
        levels = np.rint(weights / by_output)
    else:
        in_group = np.einsum("gigj->gij", covariance.reshape(groups, channels, groups, channels))
        exact = (weights / by_output).reshape(groups, outputs // groups, channels, -1).transpose(3, 0, 2, 1)
        levels = _round_in_turn(
            exact, _feedback(_tap_correlation(kernel, inputs.smoothness)), _feedback(in_group)
        )
        levels = levels.transpose(1, 3, 2, 0).reshape(weights.shape)
    rounded = levels * by_output
    change = (rounded - weights).sum(axis=(2, 3)).reshape(groups, -1, channels)
    return Rounded(rounded, steps, (change @ inputs.mean.reshape(groups, channels, 1)).ravel())


def _round_in_turn(exact: Floats, across_taps: Floats, across_channels: Floats) -> Floats:
    """Of [taps, groups, channels, outputs].

    The inputs' covariance is taken as a product of two small ones: between taps, and between channels.
    """
    levels, errors = np.empty(exact.shape, np.float32), np.empty(exact.shape, np.float32)
    for tap in range(len(exact)):
        wanted = exact[tap] + np.tensordot(across_taps[tap, :tap], exact[:tap] - levels[:tap], 1)
        for channel in range(wanted.shape[1]):
            owed = across_channels[:, channel, None, :channel] @ errors[tap, :, :channel]
            level = np.rint(wanted[:, channel] + owed[:, 0]).clip(-LARGEST_WEIGHT, LARGEST_WEIGHT)
            levels[tap, :, channel], errors[tap, :, channel] = level, wanted[:, channel] - level
    return levels


def _feedback(covariance: Floats) -> Floats:
    """Row i: the share of each earlier weight's error that weight i should absorb."""
    variance = np.einsum("...ii->...i", covariance).mean(axis=-1)[..., None, None]
    damped = covariance + (_DAMPING * np.abs(variance) + 1e-6) * np.eye(covariance.shape[-1])
    upper = np.linalg.cholesky(damped[..., ::-1, ::-1])[..., ::-1, ::-1]  # upper @ upper.T == damped
    shares = upper.swapaxes(-1, -2) / np.einsum("...ii->...i", upper)[..., None]
    return np.ascontiguousarray(shares, np.float32)


def _tap_correlation(kernel: list[int], smoothness: float) -> Floats:
    down, across = (smoothness ** np.abs(np.subtract.outer(range(side), range(side))) for side in kernel)
    return np.kron(down, across).astype(np.float32)
