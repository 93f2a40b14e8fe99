"""Each kind of CPU has its own kernels, and all must give the same results."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from drllm_jax import RoutedLM
from drllm_jax.model import backend, block
from tests import tiny


@pytest.fixture(params=[(False, True), (False, False), (True, False)], ids=["one core", "cores", "with bfloat16"])
def cpu(request, monkeypatch):
    kind = dataclasses.replace(backend.CPU, has_bfloat16=request.param[0], one_core=request.param[1])
    monkeypatch.setattr(backend, "current", lambda: kind)
    jax.clear_caches()  # traces hold the other kind's kernels
    yield
    jax.clear_caches()


def test_products_are_right_at_every_size(cpu):
    rng = np.random.default_rng(0)
    for dtype in (jnp.float32, jnp.bfloat16):
        for rows, width in ((1, 40), (1, 576), (1, 13 * 32), (3, 64), (16, 64), (49, 64)):
            # Small integers, which both types hold exactly.
            x, weight = rng.integers(-9, 9, (rows, 1, width)), rng.integers(-9, 9, (7, width))
            found = jax.jit(backend.linear)(x.astype(np.float32), weight.astype(dtype))
            np.testing.assert_array_equal(found, x @ weight.T)


def test_bfloat16_decodes_what_float32_finds_likeliest(cpu, model):
    low, stock = RoutedLM.from_pretrained(model, dtype="bfloat16"), tiny.stock(model)
    prompts, routes = tiny.random_prompts(range(4, 16)), [(1, 2, 0, 1), *tiny.random_routes(11)]
    for rows in (1, 12):
        for prompt, reply in zip(prompts, low.generate(prompts[:rows], 4, routes[:rows]), strict=False):
            reference, (*opening, last) = tiny.unrolled(stock, reply.route), reply.token_ids
            best = tiny.greedy(reference, prompt + opening, 1)
            found, expected = (tiny.logprob(reference, prompt + opening, tokens) for tokens in ([last], best))
            assert found > expected - 0.15


@pytest.mark.parametrize("mask_rows", [1, 3])
def test_attention_head_by_head_equals_all_at_once(monkeypatch, mask_rows):
    rng = np.random.default_rng(0)
    queries = jnp.asarray(rng.normal(size=(3, 5, 4, 8)))
    past, own = (block.KV(*jnp.asarray(rng.normal(size=(2, 3, 2, tokens, 8)))) for tokens in (7, 5))
    arguments = (queries, past, jnp.asarray(rng.random((3, 5, 7)) < 0.5), own)
    own_mask = jnp.asarray(rng.random((mask_rows, 5, 5)) < 0.5) | jnp.eye(5, dtype=bool)
    expected = block.attend(*arguments, own_mask)
    monkeypatch.setattr(backend, "_MANY_SCORES", 0)
    np.testing.assert_allclose(block.attend(*arguments, own_mask), expected, atol=1e-5)
