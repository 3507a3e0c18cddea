import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from cnnreg.converters.quantization.rounding import round_weights
from cnnreg.converters.quantization.statistics import MOST_CORRELATED_CHANNELS, Histogram, Moments
from tests.support import picture


def activations(seeds, channels):
    """Smooth, correlated and positive, as a layer's input is."""
    mix = np.random.default_rng(0).normal(0, 0.01, (3, channels))
    pixels = np.stack([picture(16, 16, seed) for seed in seeds]) - 100.0
    return np.maximum(pixels @ mix, 0).transpose(0, 3, 1, 2).astype(np.float32)


def convolve(batch, weights):
    outputs, channels, *kernel = weights.shape
    windows = sliding_window_view(batch, kernel, (2, 3))
    windows = windows.reshape(len(batch), -1, channels, *windows.shape[2:])
    grouped = weights.reshape(windows.shape[1], -1, channels, *kernel)
    return np.einsum("ngcyxij,gocij->nyxgo", windows, grouped).reshape(-1, outputs)


def moments_of(batch):
    moments = Moments()
    for part in np.array_split(batch, 3):
        moments.add(part)
    return moments


@pytest.mark.parametrize("shape", [(8, 12, 3, 3), (8, 12, 1, 1), (8, 6, 1, 5), (12, 1, 3, 3)], ids=str)
def test_rounding_in_turn_beats_plain_rounding_on_unseen_images(shape):
    weights = np.random.default_rng(1).normal(size=shape).astype(np.float32)
    rounded = round_weights(weights, moments_of(activations(range(30), 12)))
    steps = rounded.steps[:, None, None, None]
    levels = rounded.weights / steps
    assert np.allclose(levels, levels.round(), atol=1e-4)
    assert 255 * 2 * np.abs(levels).max().round() <= np.iinfo(np.int16).max

    unseen = activations(range(30, 60), 12)
    ours = convolve(unseen, rounded.weights - weights) - rounded.drift
    plain = convolve(unseen, (weights / steps).round() * steps - weights)
    assert np.mean(ours**2) < 0.7 * plain.var(axis=0).mean()


@pytest.mark.parametrize("channels", [5, MOST_CORRELATED_CHANNELS + 1])
def test_the_bias_takes_back_the_whole_drift_even_with_dead_channels(channels):
    random = np.random.default_rng(0)
    batch = random.uniform(size=(30, channels)).astype(np.float32)
    weights = random.normal(size=(3, channels, 1, 1)).astype(np.float32)
    batch[:, 0] = weights[0] = 0
    rounded = round_weights(weights, moments_of(batch))
    drift = (batch @ (rounded.weights - weights)[..., 0, 0].T).mean(axis=0)
    np.testing.assert_allclose(rounded.drift, drift, atol=1e-5)


@pytest.mark.parametrize("lowest", [0, -np.inf])
def test_the_range_is_as_good_as_a_search_over_the_values_finds(lowest):
    values = np.random.default_rng(0).laplace(size=1_000_000).clip(lowest).astype(np.float32)
    histogram = Histogram()
    histogram.add(values)

    def loss(low, high):
        step = (high - low) / 255
        return np.mean(((values.clip(low, high) / step).round() * step - values) ** 2)

    searched = min(loss(values.min() * share, values.max() * share) for share in np.linspace(0.5, 1, 11))
    assert loss(*histogram.best_range()) < 1.02 * searched < loss(values.min(), values.max())


def test_a_tensor_of_zeros_has_an_empty_range():
    histogram = Histogram()
    histogram.add(np.array([0.0, -0.0], np.float32))
    assert histogram.best_range() == (0, 0)
