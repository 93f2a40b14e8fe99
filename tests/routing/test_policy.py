import dataclasses

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import torch

from drllm_jax import RoutedLM, buckets, routes
from drllm_jax.routing import domain
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.routing.pooling import ENDING, pool
from drllm_jax.routing.routers import apply_knob
from tests import tiny

DENSE = routes.dense(tiny.LAYERS)


@pytest.mark.parametrize(("length", "size"), [(3, 1), (8, 1), (15, 1), (19, 2)])
def test_pooling(length, size):
    states, positions = np.random.default_rng(0).normal(size=(1, 24, 4)).astype(np.float32), np.arange(24)[None]
    pooled = pool(states, positions + 100, positions, positions < length, 8)
    windows = min(length, 8)
    assert pooled.used.sum() == windows
    expected = states[0, : windows * size].reshape(windows, size, 4).mean(1)
    np.testing.assert_allclose(pooled.windows[0, :windows], expected, atol=1e-6)
    np.testing.assert_allclose(pooled.summary[0], [*states[0, length - 1], *states[0, 1:length].mean(0)], atol=1e-6)
    assert pooled.ending[0].tolist() == [*range(99 + length, 99, -1), *[-1] * ENDING][:ENDING]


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
    np.testing.assert_allclose(apply_knob(np.array([[0.2, 0.3, 0.5]]), knob)[0], expected, atol=1e-6)


@pytest.fixture(scope="module")
def routed(lm):
    return RoutedLM(lm.replicas, tiny.random_routers())


def test_routers_read_the_states_that_enter_their_layer(routed, stocks):
    prompt = tiny.random_prompts([19])[0]
    (route,) = routed.route([prompt])
    assert routes.edits(route)
    # A spare last layer keeps the final norm off the states that are read.
    reference = tiny.unrolled(stocks("llama"), (*route[:-1], 1))
    states = reference(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    routers = routed.policy.routers
    for layer, count in enumerate(route):
        (w1, b1), (w2, b2) = ([torch.tensor(part[layer]) for part in linear] for linear in routers.mlp)
        means = states[sum(route[:layer])][0, :16].reshape(8, 2, -1).mean(1)
        logits = (torch.nn.functional.gelu(means @ w1.T + b1, approximate="tanh") @ w2.T + b2).mean(0)
        assert (logits + torch.tensor(routers.bias[layer])).argmax() == count


@hypothesis.settings(max_examples=3)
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
    capped = RoutedLM(lm.replicas, tiny.random_routers(max_edits=1)).route(prompts)
    free = routed.route(prompts)
    assert any(len(routes.edits(route)) > 1 for route in free)
    assert capped == [routes.edited(route, routes.edits(route)[1:], 1) for route in free]


def guarded_routers():
    # Only some prompts are this near to the origin at the embeddings.
    limits = [[0.2], [np.inf], [np.inf], [np.inf]]
    near = domain.Domain.stack([domain.Domain(np.zeros(128), np.full(128, 0.26), limit) for limit in limits])
    return Policy(tiny.random_routers().routers.guarded(near))


@pytest.mark.parametrize(
    "policy",
    [
        tiny.random_routers(embeddings_only=True),
        guarded_routers(),
        tiny.random_gates([(1, 0, 2, 1), (2, 1, 1, 0)], limit=0.3),
        tiny.random_depths([(1, 0, 2, 1), (2, 1, 1, 0)]),
    ],
    ids=["embeddings", "guarded", "gates", "depths"],
)
def test_the_engine_decides_as_the_plain_pass_does(lm, policy):
    prompts, routed = tiny.random_prompts(range(3, 15)), RoutedLM(lm.replicas, policy)
    tokens, mask = buckets.padded_rows([[*prompt, 7, 8] for prompt in prompts], 12, 16)
    lengths = np.array(list(map(len, prompts)))
    output = routed.model(tokens, mask, prompt_lengths=lengths)
    scores, _, chosen = zip(*routed.score_in_detail(prompts, [[7]] * 12), strict=True)
    assert output.routes.tolist() == list(map(list, chosen)) == list(map(list, routed.route(prompts)))
    assert len(set(chosen)) > 1
    logprobs = torch.tensor(np.array(output.logits)[np.arange(12), lengths - 1]).log_softmax(-1)
    np.testing.assert_allclose(scores, logprobs[:, 7], atol=1e-4)
    if policy.routers.domain if policy.routers else policy.gates.preference is None:
        assert chosen.count(DENSE) > RoutedLM(lm.replicas, policy.without_fallback()).route(prompts).count(DENSE)


def test_a_prompt_gets_the_profile_of_its_template_or_the_base_model(lm):
    endings = np.full((2, ENDING), -1, np.float32)
    endings[:, :2] = [[5, 6], [7, 6]]
    gates = dataclasses.replace(tiny.random_gates([(1, 0, 2, 1), (2, 1, 1, 0)]).gates, endings=endings)
    plans = RoutedLM(lm.replicas, Policy(gates=gates)).plans([[9, 6, 5], [9, 6, 7], [9, 5, 6], [5]])
    assert plans == [Plan.of(gates, 0), Plan.of(gates, 1), Plan(DENSE), Plan(DENSE)]


def test_a_domain_of_two_tasks_does_not_depend_on_their_order():
    rng = np.random.default_rng(0)
    tasks = [(rng.normal(size=(200, 32)) + rng.normal(size=32)).astype(np.float32) for _ in range(2)]
    seen = np.concatenate([task[:100] for task in tasks])
    found = domain.measure(seen)
    for other in (seen[::-1], rng.permutation(seen)):
        for part, expected in zip(domain.measure(other), found, strict=True):
            np.testing.assert_allclose(part, expected, rtol=1e-6)
    assert 1 < found.limit[0] < 3
    assert np.mean(found.distance(np.concatenate([task[100:] for task in tasks])) <= found.limit) > 0.98
    assert np.all(found.distance(rng.normal(size=(100, 32)) + 3 * rng.normal(size=32)) > found.limit)
