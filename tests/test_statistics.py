import math

import numpy as np
import pytest
import scipy.stats

from drllm_jax.statistics import Paired, PairedText, beats_chance, spread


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
    draws = rng.multinomial(n, [0.06, 0.06, 0.88], 2000)
    assert np.mean([Paired(n, *draw[:2]).shows_gain() for draw in draws]) < 0.055


def test_a_few_fixes_are_no_proof():
    assert [Paired(100, fixed, 0).shows_gain() for fixed in (0, 4, 5)] == [False, False, True]
    assert [Paired(100, fixed, 0).shows_gain(0.01) for fixed in (6, 7)] == [False, True]


def test_the_bound_allows_for_losses_that_the_sample_missed():
    z = scipy.stats.norm.isf(0.05)
    assert Paired(200, 0, 0).lower_bound() == pytest.approx(-(z**2) / (200 + z**2))
    assert Paired(5000, 600, 400).lower_bound(0.025) == pytest.approx(Paired(5000, 600, 400).interval()[0], abs=1e-4)


@pytest.mark.parametrize("counts", [(0, 0, 0), (1, 1, 0), (1, 0, 1), (9, 9, 0), (9, 0, 9), (2, 1, 1), (9000, 0, 8999)])
def test_the_bound_exists_at_the_extremes(counts):
    assert -1 <= Paired(*counts).lower_bound(0.01) <= Paired(*counts).delta


def test_passages_of_one_length_give_students_paired_test():
    before, after = np.random.default_rng(0).normal([[-30], [-29]], 2, (2, 12))
    paired, nats = PairedText.of(before, after, [10] * 12), scipy.stats.ttest_rel(after / 10, before / 10)
    assert paired.interval() == pytest.approx([1 - math.exp(-end) for end in nats.confidence_interval()])


def test_perplexity_weighs_tokens_and_counts_passages():
    paired = PairedText.of([-10.0, -300.0], [-20.0, -200.0], [10, 100])
    assert (paired.n, paired.delta) == (2, pytest.approx(1 - math.exp(220 / 110) / math.exp(310 / 110)))
    assert not paired.shows_gain() and not PairedText.of([-9.0], [-1.0], [1000]).shows_gain()


def test_chance():
    assert [beats_chance(correct, [0.5] * 100) for correct in (50, 58, 59)] == [False, False, True]
    assert [beats_chance(correct, [0.0] * 100) for correct in (0, 1)] == [False, True]


def test_a_spread_reaches_every_part():
    assert spread("aaaabbbb", 4) == list("aabb") and spread("ab", 5) == ["a", "b"]
