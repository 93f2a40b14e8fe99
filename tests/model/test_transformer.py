"""`lm.model`, the plain forward pass."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

from drllm_jax.errors import InputError
from tests import tiny

TOKENS, ROUTE = np.array(tiny.random_prompts([9, 9])), (1, 0, 2, 1)


@pytest.fixture(scope="module")
def gated(engine):
    return engine.model.with_policy(tiny.random_gates([ROUTE]))


@torch.no_grad()
def logits(model):
    return model(torch.tensor(TOKENS)).logits


def test_routes_replace_the_whole_policy(gated, stocks):
    stock, scales = stocks("llama"), gated.policy.get_value().gates.scales[0]
    np.testing.assert_allclose(gated(TOKENS).logits, logits(tiny.unrolled(stock, ROUTE, scales)), atol=3e-4)
    np.testing.assert_allclose(gated(TOKENS, routes=[1] * 4).logits, logits(stock), atol=3e-4)
    for spelling in ("1021", ROUTE, [ROUTE], ["1021"] * 2, np.array(ROUTE), list(np.array(ROUTE))):
        assert gated(TOKENS, routes=spelling).routes.tolist() == [list(ROUTE)] * 2


def test_hidden_states_are_what_enters_each_layer(engine, stocks):
    output = engine.model(TOKENS.tolist(), hidden_states=True, logits=False)
    expected = stocks("llama")(torch.tensor(TOKENS), output_hidden_states=True).hidden_states
    assert output.logits is None and len(output.hidden_states) == tiny.LAYERS + 1
    np.testing.assert_allclose(output.hidden_states[:-1], torch.stack(expected[:-1]).detach(), atol=3e-4)


@pytest.mark.parametrize("jit", [jax.jit, nnx.jit])
def test_routes_are_data_under_jit(gated, jit):
    traces = []

    @jit
    def run(model, tokens, mask, routes):
        traces.append(1)
        return model(tokens, mask, routes).logits

    for routes in (np.array([ROUTE, (2, 1, 1, 0)]), np.array([(0, 0, 0, 0), ROUTE])):
        expected = gated(TOKENS, routes=routes).logits
        np.testing.assert_allclose(run(gated, TOKENS, np.ones_like(TOKENS), routes), expected, atol=1e-4)
    assert len(traces) == 1


def test_gradients_reach_the_weights_through_routers(engine, stocks):
    model = engine.model.with_policy(tiny.random_routers())
    tokens = TOKENS[:1]
    (route,) = model(tokens).routes.tolist()
    found = jax.jit(jax.grad(lambda model: model(tokens).logits[0, -1, 5]))(model)
    stock = stocks("llama")
    chosen = tiny.unrolled(stock, route)(torch.tensor(tokens)).logits[0, -1, 5]
    (expected,) = torch.autograd.grad(chosen, stock.model.embed_tokens.weight)
    np.testing.assert_allclose(found.vocabulary.table.weight.get_value(), expected, atol=2e-3)


def test_a_row_of_padding_alone_gives_no_nan(gated):
    mask = np.array([[1] * 9, [0] * 9])
    assert np.isfinite(gated(np.where(mask, TOKENS, -100), mask).logits).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tokens": TOKENS[0]}, "shape"),
        ({"tokens": TOKENS * 1.0}, "integers"),
        ({"mask": np.ones((2, 8))}, "mask"),
        ({"tokens": TOKENS + tiny.VOCAB}, "between 0 and 319"),
        ({"routes": [1, 1, 3, 1]}, "0, 1 or 2"),
        ({"routes": [1, 1]}, "4 layers"),
        ({"routes": [ROUTE] * 3}, r"\[2, 4\]"),
        ({"gates": np.ones((3, 2, 64))}, "gates"),
    ],
)
def test_bad_arguments(gated, arguments, message):
    with pytest.raises(InputError, match=message):
        gated(**{"tokens": TOKENS} | arguments)
