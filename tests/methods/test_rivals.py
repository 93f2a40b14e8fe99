import dataclasses

import jax
import numpy as np
import peft
import pytest
import torch

from drllm_jax.engine import generation
from drllm_jax.engine.core import Request
from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods.rivals import AdaptedLayer
from drllm_jax.methods.rivals.flexidepth import FlexiDepth
from drllm_jax.methods.rivals.lora import LoRA
from drllm_jax.methods.rivals.mindskip import MindSkip
from drllm_jax.methods.trainer import Trainer
from drllm_jax.model.source import Source
from drllm_jax.routing.policy import Plan
from drllm_jax.storage import Folder
from drllm_jax.store.checkpoints import Progress
from tests import tiny
from tests.methods import taught

DENSE = (1, 1, 1, 1)


def initial(engine, adapter):
    rng = np.random.default_rng(0)
    return [adapter.initial(layer, index, 4, rng) for index, layer in enumerate(engine.model.layers)]


def randomised(engine, adapter):
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda part: rng.normal(0, 0.1, part.shape).astype(np.float32), initial(engine, adapter))
    layers = [AdaptedLayer(layer, adapter, own) for layer, own in zip(engine.model.layers, params, strict=True)]
    return params, engine.with_layers(layers, shares_prefixes=adapter.shares_prefixes)


def test_lora_is_pefts(engine, model):
    params, adapted = randomised(engine, LoRA())
    names = ["o_proj", "q_proj", "k_proj", "v_proj", "down_proj", "gate_proj", "up_proj"]
    reference = peft.get_peft_model(tiny.stock(model), peft.LoraConfig(r=8, lora_alpha=16, target_modules=names))
    for layer, own in zip(reference.base_model.model.model.layers, params, strict=True):
        for name, down, up in zip(names, own["down"], own["up"], strict=True):
            linear = getattr(layer.self_attn, name, None) or getattr(layer.mlp, name)
            linear.lora_A.default.weight.data, linear.lora_B.default.weight.data = torch.tensor(down), torch.tensor(up)
    tokens = np.array(tiny.random_prompts([16]))
    np.testing.assert_allclose(adapted.model(tokens).logits, reference(torch.tensor(tokens)).logits.detach(), atol=1e-3)


@pytest.mark.parametrize("adapter", [MindSkip(0.5), FlexiDepth(0.5)])
def test_cached_decoding_is_the_plain_forward_pass(engine, adapter):
    _, adapted = randomised(engine, adapter)
    prompts = tiny.random_prompts([10] * 4)
    jobs = [generation.Job(Request(tuple(prompt), Plan(DENSE)), 6, lambda _: False) for prompt in prompts]
    replies = [reply.tokens for reply in generation.generate(adapted, jobs)]
    logits = adapted.model(np.hstack([prompts, replies]), prompt_lengths=np.full(4, 10)).logits
    assert logits[:, 9:-1].argmax(-1).tolist() == replies
    assert replies != [reply.tokens for reply in generation.generate(engine, jobs)]


@pytest.mark.parametrize("adapter", [MindSkip(0.5), FlexiDepth(0.5)])
def test_the_penalty_lowers_the_work_that_is_counted(model, adapter, tmp_path):
    replicas = Replicas(Source(model), "float32")
    params = initial(replicas.engines[0], adapter)
    # With one choice twice over, the loss is nearly constant, and the penalty decides.
    lessons = [lesson._replace(replies=((7,), (7,))) for lesson in taught.constant(7)]
    loop = Trainer(replicas, dataclasses.replace(adapter, pressure=10.0), params, {"router": 0.1, "adapter": 0.0})
    options = {"steps": 7, "batch_size": 16, "seed": 0, "progress": Progress(Folder(tmp_path), "p"), "title": ""}
    before = loop.measure(params, DENSE, lessons)[1]
    after = loop.measure(loop.fit(lessons, lessons, DENSE, **options).params, DENSE, lessons)[1]
    assert before.min() == 1 and after[:2].tolist() == [1, 1] and after[2] < 0.8
