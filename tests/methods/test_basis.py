import jax.numpy as jnp
import numpy as np
import pytest

from drllm_jax.methods import basis
from drllm_jax.routing.routers import router_logits


@pytest.mark.parametrize(("questions", "size"), [(1, 8), (2, 8), (40, 300), (400, 300)])
def test_any_regression_is_an_mlp(questions, size):
    rng = np.random.default_rng(0)
    summaries = (50 + 30 * rng.normal(size=(questions, size))).astype(np.float32)
    built = basis.build(summaries)
    weights = rng.normal(size=(built.coordinates.shape[1], 3))
    logits = router_logits(built.mlp(weights), jnp.asarray(summaries[:, None]), jnp.ones((questions, 1), bool))
    np.testing.assert_allclose(logits, built.coordinates @ weights, atol=2e-3)


def test_a_bump_falls_with_the_distance_from_its_landmark():
    summaries = np.random.default_rng(0).normal(size=(300, 20)).astype(np.float32)
    components, bumps = np.split(basis.build(summaries).coordinates, [20], axis=1)
    distances = np.linalg.norm(components - components[0], axis=1)
    near = distances < 0.95
    assert bumps[:, 0].argmax() == 0 and near.sum() > 10
    assert np.corrcoef(distances[near] ** 2, bumps[near, 0])[0, 1] < -0.8
