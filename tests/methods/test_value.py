import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from drllm_jax import routes
from drllm_jax.methods import searched, value
from drllm_jax.routing.routers import router_logits
from drllm_jax.search.labels import Findings

N, ROUTES = 600, [routes.dense(3), *routes.one_edit_routes(3)]
ALL = np.ones(N, bool)


def model(rewards, summaries):
    return value.ValueModel(Findings([], [], np.zeros(N, bool), ROUTES, rewards, rewards, 0), summaries)


def unseen(rewards, summaries):
    """The last 100 questions are routed by what the others taught. Returns their rows and routes."""
    rows = np.arange(N - 100, N)
    return rows, np.array(searched._routes(model(rewards, summaries).fit(np.arange(N) < N - 100), summaries, rows))


def last_logits(routers, summaries):
    mlp, bias = jax.tree.map(lambda array: array[-1], (routers.mlp, routers.bias))
    return router_logits(mlp, jnp.asarray(summaries[:, -1:]), jnp.ones((len(summaries), 1), bool)) + bias


@pytest.fixture
def summaries():
    return np.tile(np.random.default_rng(0).normal(size=(N, 1, 12)), (1, 3, 1)).astype(np.float32)


def test_ridge_predicts_each_row_from_the_others(monkeypatch):
    monkeypatch.setattr(value, "_RIDGES", np.array([2.0]))
    x, y = np.split(np.random.default_rng(0).normal(size=(30, 6)), [5], axis=1)
    weights, intercept, _ = value.Ridge(x[1:]).fit(y[1:, 0])
    assert value.Ridge(x).fit(y[:, 0])[2][0] == pytest.approx(x[0] @ weights + intercept)


@pytest.mark.parametrize("missing", [0.0, 0.5])
def test_an_early_edit_yields_to_a_better_later_one(summaries, missing):
    signal = summaries[:, 0, 0]
    rewards = np.full((N, 7), -1.0)
    rewards[:, 0], rewards[:, ROUTES.index((0, 1, 1))], rewards[:, ROUTES.index((1, 1, 2))] = 0, 0.1, 0.3 * signal
    rewards[:, 1:][np.random.default_rng(1).random((N, 6)) < missing] = np.nan
    rows, chosen = unseen(rewards, summaries)
    signal = signal[rows]
    assert (chosen[signal > 0.7] == (1, 1, 2)).all() and (chosen[signal < -1] == (0, 1, 1)).all()


def test_held_out_routes_gain_nothing_from_noise(monkeypatch):
    monkeypatch.setattr(searched, "_FOLDS", 4)
    rng = np.random.default_rng(0)
    rewards, summaries = rng.normal(size=(N, 7)), rng.normal(size=(N, 3, 40)).astype(np.float32)
    chosen = searched.held_out_routes(model(rewards, summaries).fit, summaries, ~ALL)
    gains = [rewards[row, ROUTES.index(route)] - rewards[row].mean() for row, route in chosen.items()]
    assert abs(np.mean(gains)) < 3 / len(gains) ** 0.5


# The usual ridge spreads a linear signal over the bumps too, which pulls in its extremes.
@pytest.mark.parametrize(("strength", "tolerance"), [(0.1, 0.01), (1, 0.015)])
def test_the_stored_mlp_is_the_regression(summaries, monkeypatch, strength, tolerance):
    monkeypatch.setattr(value, "_RIDGES", strength * value._RIDGES)
    rewards = np.full((N, 7), -1.0)
    rewards[:, 0], rewards[:, ROUTES.index((1, 1, 0))] = 0, 0.2 * summaries[:, 0, 3]
    logits = last_logits(model(rewards, 100 * summaries + 50).fit(ALL), 100 * summaries + 50)
    np.testing.assert_allclose(logits[:, 0], 0.2 * summaries[:, 0, 3] - value.THRESHOLD, atol=tolerance)
    np.testing.assert_array_equal(logits[:, 1], 0)


def test_an_edit_that_helps_a_cluster_in_the_middle_is_found():
    """No linear function separates these questions from the rest."""
    points = np.random.default_rng(0).normal(size=(N, 2))
    radius = np.linalg.norm(points, axis=1)
    rewards = np.full((N, 7), -1.0)
    rewards[:, 0], rewards[:, ROUTES.index((1, 0, 1))] = 0, np.where(radius < 1, 0.5, -0.5)
    rows, chosen = unseen(rewards, np.tile(points[:, None], (1, 3, 1)).astype(np.float32))
    radius = radius[rows]
    assert (chosen[radius < 0.8] == (1, 0, 1)).all() and (chosen[(radius > 1.3) & (radius < 3)] == 1).all()


def test_prompts_that_look_alike_get_the_mean_gain():
    rewards = np.full((N, 7), -1.0)
    rewards[:, 0], rewards[:, ROUTES.index((1, 1, 0))] = 0, np.random.default_rng(0).random(N)
    alike = np.full((N, 3, 30), 50, np.float32)
    logits = last_logits(model(rewards, alike).fit(ALL), alike[:1])
    assert logits[0, 0] == pytest.approx(rewards[:, ROUTES.index((1, 1, 0))].mean() - value.THRESHOLD, abs=1e-3)


def test_label_counts_and_the_share_of_fixes_are_caps():
    questions = [types.SimpleNamespace(task="a" if row < 300 else "b") for row in range(N)]
    correct = (np.arange(N) % 300 < np.repeat([200, 14], 300))[:, None].astype(float)
    findings = Findings(questions, [(1, 1, 1)] * N, np.zeros(N, bool), ROUTES, correct, correct, 0)
    rows = findings.sample_labels({"a": 100, "b": 100}, fix_share=0.3, seed=0)
    for part, total, fixes in ((rows[rows < 300], 100, 30), (rows[rows >= 300], 20, 6)):
        assert (len(part), (correct[part] == 0).sum()) == (total, fixes)
