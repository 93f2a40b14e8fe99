"""A routed model equals a stock transformers model whose layers were dropped or doubled."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from drllm_jax import RoutedLM
from drllm_jax.model import backend
from drllm_jax.model.block import attend
from tests import tiny


def assert_parity(lm, stock, prompts, routes, count=8):
    generated = lm.generate(prompts, count, routes)
    continuations = tiny.random_prompts([5] * len(prompts), seed=1)
    scores = lm.score(prompts, continuations, routes)
    for prompt, route, reply, continuation, score in zip(
        prompts, routes, generated, continuations, scores, strict=True
    ):
        reference = tiny.unrolled(stock, route)
        assert reply.route == route
        assert reply.token_ids == tiny.greedy(reference, prompt, count)
        assert score == pytest.approx(tiny.logprob(reference, prompt, continuation), abs=1e-3)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_mixed_padded_batch(folders, family):
    routes = [(1, 2, 1, 1), (2, 1, 1, 1), (0, 0, 0, 2), *tiny.random_routes(4)]
    prompts = tiny.random_prompts([8, 8, 1, 16, 3, 40, 70])
    assert_parity(
        RoutedLM.from_pretrained(folders(family), dtype="float32"),
        tiny.stock(folders(family)),
        prompts,
        routes,
    )


def test_smollm2():
    lm = RoutedLM.from_pretrained(tiny.SMOLLM2, dtype="float32")
    texts = ["The capital of France is", "7 + 5 = 12\n34 + 8 =", "Hi", [{"role": "user", "content": "Why?"}]]
    prompts = [list(lm.tokenizer.encode(text)) for text in texts]
    assert_parity(lm, tiny.stock(tiny.SMOLLM2), prompts, tiny.random_routes(4, layers=30), count=6)


def test_accelerator_settings_with_a_large_batch(lm, model, monkeypatch):
    """Fused steps in bursts, repeats that few rows need, and rows that finish at different times."""
    settings = dataclasses.replace(backend.current(), fuse_layers=True, burst=3, tile=2048)
    monkeypatch.setattr(backend, "current", lambda: settings)
    prompts = tiny.random_prompts(range(1, 33))
    routes = [(2 if row < 3 else 1, 2 if row % 2 else 0, 1, 1) for row in range(32)]
    limits = [12 if row % 8 == 1 else 1 + row % 5 for row in range(32)]
    stock = tiny.stock(model)
    for prompt, route, limit, reply in zip(prompts, routes, limits, lm.generate(prompts, limits, routes), strict=True):
        assert reply.token_ids == tiny.greedy(tiny.unrolled(stock, route), prompt, limit)


def test_a_prompt_of_several_tiles(lm, model):
    assert_parity(lm, tiny.stock(model), tiny.random_prompts([1100, 30]), [(1, 2, 0, 1), (1, 1, 1, 1)], count=3)


def test_the_cache_grows_instead_of_overwriting(tmp_path):
    folder = tiny.save_model(tmp_path, eos_token_id=None)
    lm = RoutedLM.from_pretrained(folder, dtype="float32")
    lm.tokenizer.stop_tokens = frozenset()
    prompt, route = tiny.random_prompts([64])[0], (2, 1, 0, 1)
    # 64 + 128 columns are exactly the first capacity.
    assert lm.generate([prompt], 131, [route])[0].token_ids == tiny.greedy(
        tiny.unrolled(tiny.stock(folder), route), prompt, 131
    )


LLAMA3 = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_parameters": ..., "rope_theta": 500000.0},
        {"rope_parameters": ..., "rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3}},
        {"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 4.0}},
        {
            "rope_parameters": ...,
            "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
        },
    ],
)
def test_rope_settings(tmp_path, spelling):
    folder = tiny.save_model(tmp_path)
    tiny.edit_config(folder, **spelling)
    prompt, continuation = tiny.random_prompts([54, 10])
    (score,) = RoutedLM.from_pretrained(folder, dtype="float32").score([prompt], [continuation])
    assert score == pytest.approx(tiny.logprob(tiny.stock(folder), prompt, continuation), abs=1e-3)


def test_bfloat16_keeps_states_and_angles_in_float32(lm, model):
    low = RoutedLM.from_pretrained(model, dtype="bfloat16")
    blocks = [one.replicas.decoders[0].blocks[0] for one in (lm, low)]
    x = jnp.asarray(np.random.default_rng(0).normal(size=(1, 2, 64)), jnp.float32)
    exact, rounded = (block.project(x, jnp.array([[4095, 4094]]))[0] for block in blocks)
    np.testing.assert_allclose(rounded, exact, atol=0.05)
    assert blocks[1].finish(x, x).dtype == jnp.float32
    prompts = tiny.random_prompts([9, 20])
    np.testing.assert_allclose(low.score(prompts, [[5], [6]]), lm.score(prompts, [[5], [6]]), atol=0.15)
    assert len(low.generate(prompts[:1], 2)[0].token_ids) == 2


def test_float32_asks_accelerators_for_full_precision(lm, monkeypatch):
    monkeypatch.setattr(backend, "current", lambda: backend.ACCELERATOR)
    x = jnp.ones((1, 2, 64))

    def one_pass(block):
        queries, own = block.project(x, jnp.array([[0, 1]]))
        mask = jnp.ones((1, 2, 2), bool)
        return block.finish(x, attend(queries, own, mask, own, mask))

    text = jax.jit(one_pass).lower(lm.replicas.decoders[0].blocks[0]).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert len(products) == 11 and all("HIGHEST, HIGHEST" in line for line in products)
