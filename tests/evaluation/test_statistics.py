import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy.stats import binomtest

from cnnreg.service.evaluation.statistics import interval, p_value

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
