import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import binom, binomtest

from cnnreg.service.evaluation.statistics import (
    balanced_noise,
    binomial_tail,
    difference_interval,
    interval,
    mean_interval,
    p_value,
)

counts = st.integers(0, 3000)


@given(counts, counts)
@example(0, 1)
@example(1, 0)
@example(500_000, 501_000)
def test_intervals_and_p_values_match_scipy(first, second):
    if first + second == 0:
        assert p_value(0, 0) == 1
        return
    reference = binomtest(first, first + second)
    assert interval(first, first + second) == pytest.approx(
        reference.proportion_ci(method="wilson"), abs=1e-6
    )
    assert p_value(first, second) == pytest.approx(reference.pvalue, rel=1e-6, abs=1e-200)


@given(counts, counts, st.floats(0.001, 0.999))
def test_binomial_tails_match_scipy(least, more, chance):
    expected = binom.sf(least - 1, least + more, chance)
    assert binomial_tail(least, least + more, chance) == pytest.approx(expected, rel=1e-6, abs=1e-200)


@pytest.mark.parametrize(
    ("sizes", "recalls"),
    [([100, 1], [0.99, 0.5]), ([20, 20, 6, 20], [0.9, 0.95, 0.5, 0.9]), ([1] * 100, [0.7] * 100)],
)
def test_the_interval_of_balanced_accuracy_holds_the_truth_and_is_not_idly_wide(sizes, recalls):
    rights = np.random.default_rng(0).binomial(sizes, recalls, (400, len(sizes)))
    low, high = np.array([mean_interval(each.tolist(), sizes) for each in rights]).T
    assert ((low <= np.mean(recalls)) & (np.mean(recalls) <= high)).mean() > 0.93
    assert (high - low).mean() < 5.5 * (rights / sizes).mean(1).std()


def test_equally_good_methods_stay_within_the_noise_of_balanced_accuracy():
    sizes = np.array([300, 40, 25, 10])
    draws = np.random.default_rng(0).multinomial(sizes, [0.1, 0.1, 0.8], (2000, len(sizes)))
    within = [
        abs(np.mean((up - down) / sizes)) <= balanced_noise(up, down, sizes) for up, down, _ in draws.mT
    ]
    assert 0.94 < np.mean(within) < 0.98


@pytest.mark.parametrize("count", [20, 500])
def test_the_interval_of_a_paired_gain_holds_the_truth(count):
    draws = np.random.default_rng(0).multinomial(count, [0.12, 0.07, 0.81], 2000)
    low, high = np.array([difference_interval(fixed, broke, count) for fixed, broke, _ in draws]).T
    assert 0.93 < ((low <= 0.05) & (high >= 0.05)).mean() < 0.99
