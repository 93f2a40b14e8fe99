"""Each kind of device has its own kernels and sizes, and all must give the same results."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from drllm_jax import RoutedLM
from drllm_jax.model import attention, backend
from drllm_jax.model.attention import KV, Rows
from tests import tiny


def pretend(monkeypatch, kind, **changes):
    monkeypatch.setattr(backend, "current", lambda: dataclasses.replace(kind, **changes))


@pytest.mark.parametrize("has_bfloat16", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_products_and_their_gradients_are_right_at_every_size(monkeypatch, has_bfloat16, dtype):
    pretend(monkeypatch, backend.CPU, has_bfloat16=has_bfloat16)
    rng = np.random.default_rng(0)

    @jax.jit
    def both_ways(x, weight, dy):
        y, backward = jax.vjp(lambda x, weight: backend.linear(x, weight, dtype), x, weight)
        return y, *backward(dy)

    for rows in (1, 3, 65):
        # Small integers, which both types hold exactly.
        x, weight, dy = (rng.integers(-2, 3, shape).astype(np.float32) for shape in ((rows, 40), (7, 40), (rows, 7)))
        expected = (x @ weight.T, dy @ weight, dy.T @ x)
        for found, right in zip(both_ways(x, weight.astype(dtype), dy), expected, strict=True):
            np.testing.assert_array_equal(np.asarray(found, np.float32), right)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_bfloat16_decodes_what_float32_finds_likeliest(folders, stocks, family):
    (prompt,), route = tiny.random_prompts([9]), (1, 2, 0, 1)
    (reply,) = RoutedLM.from_pretrained(folders(family), dtype="bfloat16").generate([prompt], 4, [route])
    reference, (*opening, last) = tiny.unrolled(stocks(family), route), reply.token_ids
    best = tiny.greedy(reference, prompt + opening, 1)
    found, expected = (tiny.logprob(reference, prompt + opening, tokens) for tokens in ([last], best))
    assert found > expected - 0.15


def attended(q, kv):
    positions = jnp.arange(q.shape[1])[None]
    return attention.attend(q, *Rows(positions, positions >= 0, None).keys(kv)[:3], window=50, may_fuse=False)


def test_attention_in_blocks_equals_all_at_once(monkeypatch):
    rng = np.random.default_rng(0)
    q, kv = rng.normal(size=(1, 75, 4, 8)), KV(*rng.normal(size=(2, 1, 2, 75, 8)))
    expected = jax.jit(lambda *parts: attended(*parts))(q, kv)
    pretend(monkeypatch, backend.CPU, scores=1)
    np.testing.assert_allclose(jax.jit(lambda *parts: attended(*parts))(q, kv), expected, atol=1e-5)


def test_scores_for_32k_tokens_never_exist_at_once(monkeypatch):
    pretend(monkeypatch, backend.ACCELERATOR)
    q, kv = jax.ShapeDtypeStruct((1, 2**15, 24, 128), np.float32), jax.ShapeDtypeStruct((1, 8, 2**15, 128), np.float32)
    compiled = jax.jit(lambda *parts: attended(*parts)).lower(q, KV(kv, kv)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * 2**30  # all scores would take 96 GiB


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5_text"])
def test_float32_asks_accelerators_for_full_precision(engines, family, monkeypatch):
    layer, real = engines(family).model.layers[0], np.ones((1, 2), bool)
    pretend(monkeypatch, backend.ACCELERATOR)
    run = jax.jit(lambda layer, x: layer(x, Rows(jnp.array([[0, 1]]), real, real), np.ones((2, 64))))
    products = [line for line in run.lower(layer, np.ones((1, 2, 64))).as_text().splitlines() if "dot_general" in line]
    assert len(products) >= 6 and all("HIGHEST, HIGHEST" in line for line in products)


@pytest.mark.parametrize(("statistics", "expected"), [({"bytes_limit": 60 * 2**30}, 60), ({}, 14), (None, 14)])
def test_a_device_may_not_know_its_memory(monkeypatch, statistics, expected):
    pretend(monkeypatch, backend.ACCELERATOR)
    monkeypatch.setattr(jax, "local_devices", lambda: [types.SimpleNamespace(memory_stats=lambda: statistics)])
    assert backend.device_bytes() == expected * 2**30
