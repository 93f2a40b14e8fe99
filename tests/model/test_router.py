import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from drllm_jax import RoutedLM, routes
from drllm_jax.model import router
from tests import planted, tiny


@pytest.mark.parametrize(("length", "size"), [(3, 1), (8, 1), (15, 1), (19, 2)])
def test_pooling(length, size):
    states = np.random.default_rng(0).normal(size=(1, 24, 4)).astype(np.float32)
    pooled = router.pool(jnp.asarray(states), jnp.array([length]), 8)
    windows = min(length, 8)
    assert pooled.used.sum() == windows
    expected = states[0, : windows * size].reshape(windows, size, 4).mean(1)
    np.testing.assert_allclose(pooled.windows[0, :windows], expected, atol=1e-6)
    np.testing.assert_allclose(pooled.summary[0], [*states[0, length - 1], *states[0, 1:length].mean(0)], atol=1e-6)


@pytest.mark.parametrize(
    ("knob", "expected"),
    [
        (-1, [1, 0, 0]),
        (-0.75, [0.6, 0.15, 0.25]),
        (-0.5, [0.2, 0.3, 0.5]),
        (0, [0.1, 0.65, 0.25]),
        (0.5, [0, 1, 0]),
        (1, [0, 0, 1]),
    ],
)
def test_knob(knob, expected):
    np.testing.assert_allclose(router.apply_knob(jnp.array([[0.2, 0.3, 0.5]]), knob)[0], expected, atol=1e-6)


def test_routers_read_the_states_that_enter_their_layer(lm, model):
    policy, prompt = planted.random_policy(), tiny.random_prompts([19])[0]
    (route,) = RoutedLM(lm.replicas, policy).route([prompt])
    assert routes.edits(route)
    # A spare last layer keeps the final norm off the states that are read.
    reference = tiny.unrolled(tiny.stock(model), (*route[:-1], 1))
    states = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    for layer, count in enumerate(route):
        (w1, b1), (w2, b2) = ([torch.tensor(part[layer]) for part in linear] for linear in policy.mlp)
        means = states[sum(route[:layer])][0, :16].reshape(8, 2, -1).mean(1)
        assert (torch.nn.functional.gelu(means @ w1.T + b1, approximate="tanh") @ w2.T + b2).mean(0).argmax() == count


@pytest.fixture(scope="module")
def routed(lm):
    return RoutedLM(lm.replicas, planted.random_policy())


@hypothesis.settings(max_examples=5)
@hypothesis.given(st.lists(st.integers(1, 20), min_size=8, max_size=8), st.integers(0, 99))
def test_batch_mates_and_padding_change_nothing(routed, lengths, seed):
    prompts = tiny.random_prompts(lengths, seed)
    together = routed.generate(prompts, 4)
    assert together == [routed.generate([prompt], 4)[0] for prompt in prompts]
    assert len({reply.route for reply in together}) > 1


def test_the_prompt_alone_decides(routed):
    prompts = tiny.random_prompts([5, 9, 12])
    chosen = routed.route(prompts)
    assert routed.generate(prompts, 20) == routed.generate(prompts, 20, chosen)
    continuations = tiny.random_prompts([9, 30, 12, 1], seed=3)
    detail = routed.score_in_detail([prompts[0]] * 4, continuations)
    assert {route for _, _, route in detail} == {chosen[0]}
    expected = routed.score([prompts[0]] * 4, continuations, [chosen[0]] * 4)
    np.testing.assert_allclose([score for score, _, _ in detail], expected, atol=1e-4)


def test_the_cap_keeps_the_first_edits(lm, routed):
    prompts = tiny.random_prompts(range(3, 15))
    capped = RoutedLM(lm.replicas, planted.random_policy(max_edits=1)).route(prompts)
    free = routed.route(prompts)
    assert any(len(routes.edits(route)) > 1 for route in free)
    assert capped == [routes.edited(route, routes.edits(route)[1:], 1) for route in free]
