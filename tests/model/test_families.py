"""Every family equals a stock transformers model whose layers were dropped or doubled, and scaled by the gates."""

import jax
import numpy as np
import pytest
import torch

from drllm_jax import buckets
from drllm_jax.engine import generation
from drllm_jax.engine.core import Request
from drllm_jax.model import convert, families, memory
from drllm_jax.model.source import Source
from drllm_jax.routing.policy import Plan
from drllm_jax.search import sweep
from drllm_jax.tasks import arc, prompts
from drllm_jax.tasks.task import Example
from tests import tiny

pytestmark = pytest.mark.parametrize("family", tiny.FAMILIES)
ROUTES = [(1, 2, 1, 1), (2, 1, 0, 1), (0, 0, 0, 2), (1, 1, 2, 2)]
PROMPTS = [tuple(prompt) for prompt in tiny.random_prompts([8, 1, 3, 70])]
SCALES = np.stack([np.ones_like(tiny.random_scales()), *map(tiny.random_scales, (1, 1, 2))])
PLANS = [Plan(ROUTES[0]), *map(Plan.gated, ROUTES[1:], SCALES[1:])]


@pytest.fixture
def references(stocks, family):
    return [tiny.unrolled(stocks(family), route, scales) for route, scales in zip(ROUTES, SCALES, strict=True)]


def test_the_plain_pass_and_its_gradient(engines, stocks, family):
    tokens, mask = buckets.padded_rows(PROMPTS, len(PROMPTS), 72)
    tokens[::2], mask[::2] = np.roll(tokens[::2], 60, axis=1), np.roll(mask[::2], 60, axis=1)  # padding on both sides
    weights = np.random.default_rng(0).normal(size=(*mask.shape, tiny.VOCAB)).astype(np.float32) * mask[..., None]

    def loss(gates):
        logits = engines(family).model(tokens, mask, ROUTES, gates=gates).logits
        return (logits * weights).sum(), logits

    gradient, logits = jax.device_get(jax.grad(loss, has_aux=True)(SCALES))
    for row, (prompt, route) in enumerate(zip(PROMPTS, ROUTES, strict=True)):
        gates = torch.tensor(SCALES[row], requires_grad=True)
        expected = tiny.unrolled(stocks(family), route, gates)(torch.tensor([prompt]), use_cache=False).logits[0]
        (expected * torch.tensor(weights[row, mask[row]])).sum().backward()
        np.testing.assert_allclose(logits[row, mask[row]], expected.detach(), atol=3e-4)
        np.testing.assert_allclose(gradient[row], gates.grad, atol=2e-4 * gates.grad.abs().max().item())


def test_scores_and_cached_decoding_past_the_window(engines, references, family):
    continuations = ((5, 6, 7, 8), (5, 6, 9), (11,))
    requests = [Request(prompt, plan, continuations) for prompt, plan in zip(PROMPTS, PLANS, strict=True)]
    count = tiny.WINDOW + 4
    jobs = [generation.Job(request, count, lambda tokens: False) for request in requests]
    for reply, prompt, reference in zip(generation.generate(engines(family), jobs), PROMPTS, references, strict=True):
        assert reply.tokens == tiny.likeliest_tokens(reference, prompt, reply.tokens)
        assert len(reply.tokens) == count
        expected = [tiny.logprob(reference, prompt, tokens) for tokens in continuations]
        np.testing.assert_allclose([score.logprob for score in reply.scores], expected, atol=3e-4)


def test_a_search_grades_as_the_unrolled_model_does(engines, stocks, lm, family):
    question = prompts.ask("", Example("", "red cat", "B", tiny.WORDS[:3]), arc.RANKED, lm.tokenizer)
    tried = [(1, 1, 1, 1), *ROUTES[:2]]
    for rollout in sweep.search(engines(family), lm.tokenizer, [question], tried)[question]:
        reference = tiny.unrolled(stocks(family), rollout.route)
        expected = [tiny.logprob(reference, question.prompt, tokens) for tokens in question.continuations]
        assert rollout.gold_logprob == pytest.approx(expected[question.gold] - np.logaddexp.reduce(expected), abs=3e-4)
        assert rollout.correct == (np.argmax(expected) == question.gold)


def test_memory_figures_are_those_of_the_arrays(engines, folders, family):
    engine, spec = engines(family), families.spec_of(Source(folders(family)).base_config)
    assert memory.weight_bytes(spec, np.dtype(np.float32), 1) == bytes_of(engine.model)
    shaped = convert.abstract(spec, np.dtype(np.float32), engine.mesh)
    run = jax.eval_shape(lambda model: model(np.ones((1, 10), int), memories=True).memories, shaped)
    assert [10 * one.cache + one.recurrent for one in engine.layer_footprints] == list(map(bytes_of, run))


def bytes_of(tree):
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
