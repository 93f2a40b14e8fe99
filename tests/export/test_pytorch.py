"""Every family's exports, used in a fresh PyTorch process, against the plain JAX forward pass."""

import dataclasses
import functools
import json
import os

import numpy as np
import pytest
import torch

from drllm_jax import buckets
from drllm_jax.export import folder as exports
from drllm_jax.export import manifest
from drllm_jax.model.source import Source
from drllm_jax.routing.domain import Domain
from drllm_jax.routing.gates import BASE
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.storage import Folder
from tests import planted, tiny

NEW = 8
PROMPTS = [
    [*prompt, last] for prompt, last in zip(tiny.random_prompts([10, 4, 0, 18, 7]), (5, 6, 7, 5, 5), strict=True)
]
STOCK = Plan.gated((0, 2, 2, 1), tiny.random_scales(7))
# The shortest prompts lie outside it, as their mean embedding is the longest.
DOMAIN = Domain.stack([Domain(np.zeros(128), np.ones(128), [limit]) for limit in (0.016, np.inf, np.inf, np.inf)])
ROUTERS = {
    "llama": planted.random_policy(),
    "qwen2": planted.random_policy(pooling="summary", max_edits=2, domain=DOMAIN, seed=1),
    "qwen3": planted.random_policy(depth=3, windows=3, embeddings_only=True, knob=-0.498, seed=2),
    "qwen3_5_text": planted.random_policy(),
}
ROUTED = [(family, "gates") for family in tiny.FAMILIES] + [(family, "routers") for family in ROUTERS]
ROUTED += [("llama", "depths")]


def gates():
    """Prompts that end in 5 get the nearer of two profiles, those that end in 6 the third, and others fall back."""
    found = tiny.random_gates([(0, 2, 1, 2), (2, 1, 0, 1), (1, 0, 2, 0)]).gates
    endings = found.endings.copy()
    endings[:, 0] = 5, 5, 6
    return Policy(gates=dataclasses.replace(found, endings=endings))


def policy_of(family, kind):
    if kind == "depths":
        return tiny.random_depths([(0, 2, 1, 2), (2, 1, 0, 1), (1, 0, 2, 0)])
    return gates() if kind == "gates" else ROUTERS[family]


@pytest.fixture(scope="module")
def exported(folders, tmp_path_factory):
    made = {}
    for family, kind in ROUTED + [(family, "stock") for family in tiny.FAMILIES]:
        source, folder = Source(folders(family)), tmp_path_factory.mktemp(f"{family}_{kind}")
        files = (
            exports.unrolled(source, STOCK, []) if kind == "stock" else exports.routed(source, policy_of(family, kind))
        )
        manifest.replace(Folder(folder), files, {})
        made[family, kind] = str(folder)
    return made


@pytest.fixture(scope="module", params=["installed", "4.56"])
def used(request, exported, tmp_path_factory):
    """What the consumer finds. TRANSFORMERS_4 may name a folder into which pip has installed transformers 4.56."""
    libraries = "" if request.param == "installed" else os.environ.get("TRANSFORMERS_4")
    if libraries is None:
        pytest.skip("TRANSFORMERS_4 is not set")
    known = {key: folder for key, folder in exported.items() if not (libraries and key[0] == "qwen3_5_text")}
    environment = os.environ | {"PYTHONPATH": libraries, "HF_MODULES_CACHE": str(tmp_path_factory.mktemp("modules"))}
    output = tiny.succeed(tiny.ROOT / "tests/export/consumer.py", json.dumps(PROMPTS), *known.values(), env=environment)
    found = json.loads(output.splitlines()[-1])
    return lambda *key: found[known[key]] if key in known else pytest.skip("transformers 4 lacks this family")


def in_jax(model, replies, **options):
    """Each prompt's route, its likeliest tokens along `replies`, and the logits after them."""
    rows = [prompt + reply for prompt, reply in zip(PROMPTS, replies, strict=True)]
    lengths = np.array(list(map(len, PROMPTS)))
    output = model(*buckets.padded_rows(rows, len(rows), 32), prompt_lengths=lengths, **options)
    logits = np.stack([row[n - 1 : n + NEW] for row, n in zip(np.asarray(output.logits), lengths, strict=True)])
    return output.routes.tolist(), logits[:, :NEW].argmax(-1).tolist(), logits[:, NEW]


@pytest.mark.parametrize(("family", "kind"), ROUTED)
def test_routed_exports_equal_jax(family, kind, used, engines, stocks):
    found, policy = used(family, kind), policy_of(family, kind)
    routes, tokens, logits = in_jax(engines(family).model.with_policy(policy), found["tokens"])
    assert found["routes"] == routes and len(set(map(tuple, routes))) > (2 if kind == "gates" else 1)
    assert found["tokens"] == tokens and found["by_hand"] == tokens[0]
    np.testing.assert_allclose(found["logits"], logits, atol=1e-3)

    reference = functools.partial(tiny.unrolled, stocks(family))
    assert found["given"] == tiny.likeliest_tokens(reference((0, 2, 1, 0)), PROMPTS[0], found["given"])
    scales = {plan.route: plan.scales for plan in policy.plans([BASE, 0, 1, 2])}
    for prompt, route, beams in zip(PROMPTS, routes, found["beams"], strict=False):
        model = reference(route, scales.get(tuple(route)))
        best = model.generate(
            torch.tensor([prompt]), max_new_tokens=NEW, num_beams=3, eos_token_id=None, use_cache=False
        )
        assert beams == best[0, len(prompt) :].tolist()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_stock_exports_equal_jax(family, used, engines):
    tokens = used(family, "stock")["tokens"]
    assert tokens == in_jax(engines(family).model, tokens, routes=STOCK.route, gates=STOCK.scales)[1]


@pytest.mark.parametrize("kind", ["gates", "routers"])
def test_other_ways_to_use_an_export(kind, used, lm):
    found = used("llama", kind)
    assert found["refused"]
    assert found["uncached"] == found["tokens"]
    assert found["policy_types"] == ["torch.float32"]
    assert found["chat"] == lm.tokenizer.chat([{"role": "user", "content": "hi"}])
    assert found["pipeline"][0] == found["pipeline"][1]
