import numpy as np
import pytest
import scipy.stats

from drllm_jax.statistics import Paired


def test_counts():
    paired = Paired.of([True, True, False, False, False], [True, False, True, True, False])
    assert (paired, paired.delta) == (Paired(5, 2, 1), 0.2)


@pytest.mark.parametrize(("fixed", "broken"), [(0, 3), (12, 4), (7, 7), (60, 35)])
def test_mcnemar_is_the_exact_binomial_test(fixed, broken):
    assert Paired(500, fixed, broken).mcnemar_p == pytest.approx(scipy.stats.binomtest(fixed, fixed + broken).pvalue)


@pytest.mark.parametrize("n", [30, 1000])
def test_intervals_cover_and_luck_rarely_passes(n):
    rng = np.random.default_rng(0)
    intervals = [Paired(n, *draw[:2]).interval() for draw in rng.multinomial(n, [0.08, 0.05, 0.87], 2000)]
    assert 0.935 < np.mean([low <= 0.03 <= high for low, high in intervals]) < 0.99
    assert np.mean([Paired(n, *draw[:2]).is_gain for draw in rng.multinomial(n, [0.06, 0.06, 0.88], 2000)]) < 0.055


def test_a_few_fixes_are_no_proof():
    assert [Paired(100, fixed, 0).is_gain for fixed in (0, 4, 5)] == [False, False, True]
