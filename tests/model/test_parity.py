"""Parity with transformers beyond each family's usual settings."""

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from drllm_jax import RoutedLM
from drllm_jax.model import families
from drllm_jax.model.attention import Rows
from drllm_jax.model.source import Source
from tests import tiny


def assert_parity(lm, stock, prompts, routes, count):
    generated = lm.generate(prompts, count, routes)
    continuations = tiny.random_prompts([5] * len(prompts), seed=1)
    scores = lm.score(prompts, continuations, routes)
    for prompt, route, reply, tokens, score in zip(prompts, routes, generated, continuations, scores, strict=True):
        reference = tiny.unrolled(stock, route)
        assert reply.route == route
        assert reply.token_ids == tiny.greedy(reference, prompt, count)
        assert score == pytest.approx(tiny.logprob(reference, prompt, tokens), abs=1e-3)


def test_smollm2():
    if not isinstance(huggingface_hub.try_to_load_from_cache(tiny.SMOLLM2, "model.safetensors"), str):
        pytest.skip("SmolLM2 is not in the hub's cache")
    folder = huggingface_hub.try_to_load_from_cache(tiny.SMOLLM2, "config.json").removesuffix("config.json")
    lm = RoutedLM.from_pretrained(folder, dtype="float32")
    prompts = [list(lm.tokenizer.encode(text)) for text in ("7 + 5 = 12\n34 + 8 =", "Hi")]
    assert_parity(lm, tiny.stock(folder), prompts, tiny.random_routes(2, layers=30), count=4)


def test_a_prompt_of_several_tiles(lm, stocks):
    assert_parity(lm, stocks("llama"), tiny.random_prompts([700, 30]), [(1, 2, 0, 1), (1, 1, 1, 1)], count=3)


LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("family", "spelling"),
    [
        ("llama", {"rope_theta": 500000.0}),
        ("llama", {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": YARN, "original_max_position_embeddings": 128}),
        ("gemma3_text", {"rope_theta": 5e4, "rope_local_base_freq": 300.0, "rope_scaling": YARN}),
        *((family, {}) for family in tiny.FAMILIES),
    ],
)
def test_a_config_means_what_it_means_to_transformers(family, spelling):
    """In transformers 4's spelling, and with all that has a default left out."""
    given = {name: value for name, value in tiny.settings(family).items() if not name.startswith("rope_")} | spelling
    spec = families.spec_of(given | {"model_type": family})
    with torch.device("meta"):
        stock = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **given))
    rotary = type(stock.model.rotary_emb)(stock.config)
    assert spec.kinds == (getattr(stock.config, "layer_types", None) or ["full_attention"] * tiny.LAYERS)
    assert spec.tied == stock.config.tie_word_embeddings
    for index, kind in enumerate(spec.kinds):
        prefix = f"{kind}_" if family == "gemma3_text" else ""
        if rope := spec.rope(index):
            np.testing.assert_allclose(rope.frequencies, getattr(rotary, f"{prefix}inv_freq"), rtol=1e-5)
            assert rope.amplitude == pytest.approx(getattr(rotary, f"{prefix}attention_scaling"))


def test_scaled_rope(tmp_path):
    folder = tiny.save_model(tmp_path, rope_scaling=YARN)
    prompt, continuation = tiny.random_prompts([54, 10])
    (score,) = RoutedLM.from_pretrained(folder, dtype="float32").score([prompt], [continuation])
    assert score == pytest.approx(tiny.logprob(tiny.stock(folder), prompt, continuation), abs=1e-3)


TOWERS = {
    "gemma3": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
    "qwen3_5": {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64},
}


@pytest.mark.parametrize(("name", "tied"), [("gemma3", True), ("qwen3_5", False)])
def test_a_checkpoint_with_a_vision_tower_loads_its_text_model(tmp_path, name, tied):
    # The text config says the opposite about its head, and is wrong.
    text = tiny.settings(f"{name}_text", tie_word_embeddings=not tied)
    config = transformers.AutoConfig.for_model(
        name, text_config=text, vision_config=TOWERS[name], tie_word_embeddings=tied
    )
    torch.manual_seed(0)
    stock = tiny.randomised(transformers.AutoModelForImageTextToText.from_config(config)).eval()
    stock.save_pretrained(tmp_path)
    tiny.save_tokenizer(tmp_path)
    assert any("vis" in tensor for tensor in Source(str(tmp_path)).all_tensors)
    prompt, continuation = tiny.random_prompts([12, 3])
    (score,) = RoutedLM.from_pretrained(tmp_path, dtype="float32").score([prompt], [continuation])
    assert score == pytest.approx(tiny.logprob(stock, prompt, continuation), abs=1e-3)


def test_bfloat16_keeps_states_and_angles_in_float32(engine, model):
    low = RoutedLM.from_pretrained(model, dtype="bfloat16").model
    x, real = np.random.default_rng(0).normal(size=(1, 2, 64)).astype(np.float32), np.ones((1, 2), bool)
    run = jax.jit(lambda layer: layer(x, Rows(jnp.array([[4094, 4095]]), real, real), np.ones((2, 64))))
    (states, exact), (low_states, rounded) = (run(one.layers[0]) for one in (engine.model, low))
    assert low_states.dtype == jnp.float32
    np.testing.assert_allclose(rounded.keys.astype(np.float32), exact.keys, atol=0.05)
    np.testing.assert_allclose(low_states, states, atol=0.15)
