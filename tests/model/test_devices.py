"""Sharding on virtual devices, and lowering for accelerators at real shapes."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from drllm_jax import config as configuration
from drllm_jax.engine import decoding, forest, scoring, wave
from drllm_jax.engine.core import Flat
from drllm_jax.engine.padded import resized
from drllm_jax.engine.sampling import Sampling
from drllm_jax.methods import paper
from drllm_jax.model import backend, convert, families, memory, sharding
from drllm_jax.model.attention import Rows
from drllm_jax.routing import policy as policies
from drllm_jax.routing.pooling import pool
from tests import tiny
from tests.model import on_meshes

FIELDS = (
    *("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "tie_word_embeddings"),
)
PUBLISHED = {
    "llama": ((32, 4096, 14336, 32, 8, 128, 128256, False), {}),  # Llama 3.1 8B
    "qwen2": ((28, 3584, 18944, 28, 4, 128, 152064, False), {}),  # Qwen2.5 7B
    "qwen3": ((28, 1024, 3072, 16, 8, 128, 151936, True), {}),  # Qwen3 0.6B
    "mistral": ((32, 4096, 14336, 32, 8, 128, 32000, False), {"sliding_window": 4096}),  # Mistral 7B v0.1
    "smollm3": ((36, 2048, 11008, 16, 4, 128, 128256, True), {}),  # SmolLM3 3B
    "gemma3_text": ((26, 1152, 6912, 4, 1, 256, 262144, True), {"sliding_window": 512}),  # Gemma 3 1B
    "qwen3_moe": ((48, 2048, 6144, 32, 4, 128, 151936, False), {"norm_topk_prob": True}),  # Qwen3 30B-A3B
    "qwen3_5_text": ((32, 4096, 12288, 16, 4, 256, 248320, False), {}),  # Qwen3.5 9B
}
BFLOAT16 = jnp.dtype(jnp.bfloat16)


def test_meshes_agree_with_transformers(folders, stocks):
    named = {folders(family): family for family in tiny.FAMILIES}
    run = tiny.python("-m", "tests.model.on_meshes", *named, devices=4)
    assert run.returncode == 0 and "Involuntary full rematerialization" not in run.stderr, run.stderr[-3000:]
    found = json.loads(run.stdout)
    assert len(found) == len(named) + 1
    for folder, _, model, result in found:
        stock, prompt = stocks(named[folder]), on_meshes.PROMPT
        reference = tiny.unrolled(stock, on_meshes.ROUTE)
        for tokens, logprob in result["replies"]:
            assert tokens == tiny.likeliest_tokens(reference, prompt, tokens)
            assert logprob == pytest.approx(tiny.logprob(reference, prompt, on_meshes.CONTINUATION), abs=3e-4)
        # Every matrix is split, the experts' too.
        whole, small = 4 * stock.num_parameters(), result["replicated"]
        assert result["bytes"] == [result["planned"]] * 4 == [small + (whole - small) // model] * 4
        assert small < 0.03 * whole


def published(family):
    shape, others = PUBLISHED[family]
    return transformers.AutoConfig.for_model(family, **dict(zip(FIELDS, shape, strict=True)), **others)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(backend, "current", lambda: backend.ACCELERATOR)


def array(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def assert_lowers(function, *arguments):
    function = jax.jit(function)
    assert " cond[" not in str(function.trace(*arguments).jaxpr)  # on a GPU, a condition waits for the host
    exported = jax.export.export(function, platforms=("tpu", "cuda"))(*arguments)
    assert len(exported.mlir_module_serialized) < 200_000  # far less than any weight matrix


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_published_shape_lowers_for_tpu_and_cuda(family, accelerator):
    spec = families.spec_of(published(family).to_dict())
    mesh = jax.sharding.AbstractMesh((1, 8), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    model, width, ints = convert.abstract(spec, BFLOAT16, mesh), spec.width, functools.partial(array, dtype=np.int32)
    size, real = backend.ACCELERATOR.tile, array(64, 128, dtype=bool)
    depth, end = np.arange(size, dtype=np.int32) % 128, (np.arange(size) // 128 + 1) * 128
    (piece,) = forest.pieces(depth, end, [(0, size)])

    # One layer of each kind.
    for layer in {jax.tree.structure(layer): layer for layer in model.layers}.values():
        if layer.attention.shares_prefixes:
            assert_lowers(wave.tile_pass, Flat.of(layer), array(size, width), piece.tile, array(2, width))
        else:
            rows = Rows(ints(64, 128), real, real)
            assert_lowers(type(layer).__call__, layer, array(64, 128, width), rows, array(2, width))
        grow = functools.partial(resized, capacity=256, mesh=mesh)
        cache = jax.eval_shape(grow, memory.memory_shapes(layer), ints(64))
        step = (array(64, 1, width), ints(64, 1), array(64, dtype=bool), array(64, 2, width), cache)
        assert_lowers(decoding.cached_pass, Flat.of(layer), *step)
    vocabulary, sample = (
        Flat.of(model.vocabulary),
        functools.partial(decoding.next_tokens, sampling=Sampling(1, 5, 0.9)),
    )
    assert_lowers(scoring.read_logits, vocabulary, array(512, width), ints(512), ints(512))
    assert_lowers(sample, vocabulary, array(64, 1, width), ints(64, 1), ints(64))


def test_routers_and_their_training_lower_for_tpu_and_cuda(accelerator):
    settings = configuration.default().train
    recipe = paper.Recipe(**{name: settings[name] for name in paper.Recipe.__dataclass_fields__})
    mlp = jax.eval_shape(lambda: paper.initialise(recipe, 2, 4096, 0))
    state = (mlp, jax.eval_shape(paper.optimiser(recipe, 100).init, mlp))
    labels = array(16, 2, dtype=np.int32)
    batch = paper.Batch(array(16, 2, 8, 4096), array(16, 8, dtype=bool), labels, array(16, dtype=bool))
    assert_lowers(functools.partial(paper.train_step, recipe=recipe, steps=100), state, batch, array(3))

    def decide(policy, states, tokens):
        pooled = pool(states, tokens, tokens, tokens >= 0, 8)
        return policies.step(policy, 1, policies.start(policy, pooled), pooled)

    policy = policies.Policy(policies.Routers(mlp, array(2, 3)))
    assert_lowers(decide, policy, array(64, 128, 4096), array(64, 128, dtype=np.int32))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_published_shape_has_the_weights_and_cache_that_transformers_gives_it(family, accelerator):
    config = published(family)
    spec = families.spec_of(config.to_dict())
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(config)
    model = convert.abstract(spec, BFLOAT16, sharding.replica_meshes(1, 1)[0])
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == stock.num_parameters()
    assert memory.weight_bytes(spec, BFLOAT16, 1) == pytest.approx(2 * stock.num_parameters(), rel=1e-3)
    keys = sum(layer.self_attn.k_proj.out_features for layer in stock.model.layers if hasattr(layer, "self_attn"))
    assert sum(layer.cache for layer in memory.Footprint.by_layer(model)) == 2 * 2 * keys
    if family == "qwen3_moe":
        assert memory.active_parameters(model) == pytest.approx(3.35e9, rel=0.01)
