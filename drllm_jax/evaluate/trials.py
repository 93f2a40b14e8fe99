"""Running routes and policies on questions, through the store, so that evaluation resumes and spreads too."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from drllm_jax import routes
from drllm_jax.inference.rollouts import Rollout, roll_out
from drllm_jax.inference.scoring import decide_routes
from drllm_jax.inference.wave import Request
from drllm_jax.model.decoder import Decoder
from drllm_jax.model.router import Policy
from drllm_jax.routes import Route
from drllm_jax.search.store import Chunk, Store
from drllm_jax.storage import json_line
from drllm_jax.tasks.prompts import Question

# One policy or route for all questions, or a route for each.
Method = Policy | Route | Mapping[Question, Route]


def _identity(policy: Policy) -> Any:
    content = hashlib.sha256()
    for array in policy.arrays().values():
        content.update(array.tobytes())
    return [policy.settings(), content.hexdigest()]


def _choice(method: Method, question: Question) -> Policy | Route:
    return method[question] if isinstance(method, Mapping) else method


def run(
    store: Store,
    questions: Sequence[Question],
    methods: Mapping[str, Method],
    *,
    title: str,
    outputs: bool = False,
) -> dict[str, list[Rollout]]:
    """All methods run in the same waves, so they share whatever layers they have in common."""
    policies = {method: _identity(method) for method in methods.values() if isinstance(method, Policy)}

    def pairs(chunk: Chunk) -> list[tuple[Question, Policy | Route]]:
        return [(question, _choice(method, question)) for question in chunk for method in methods.values()]

    def work(decoder: Decoder, chunk: Chunk) -> bytes:
        rollouts = roll_out(decoder, store.replicas.tokenizer, pairs(chunk), outputs=outputs)
        return json_line([rollout.to_json() for rollout in rollouts])

    def inputs(chunk: Chunk) -> Any:
        return [
            outputs,
            [policies[choice] if isinstance(choice, Policy) else choice for _, choice in pairs(chunk)],
        ]

    found: dict[tuple[Question, str], Rollout] = {}
    for chunk, file in store.compute("trials/*.json", questions, work, inputs=inputs, title=title):
        rollouts = map(Rollout.from_json, store.folder.read_json(file))
        found |= {(question, name): next(rollouts) for question in chunk for name in methods}
    return {name: [found[question, name] for question in questions] for name in methods}


def decide(store: Store, questions: Sequence[Question], policy: Policy) -> list[Route]:
    def work(decoder: Decoder, chunk: Chunk) -> bytes:
        chosen = decide_routes(decoder, [Request(question.prompt, policy) for question in chunk])
        return json_line([routes.to_digits(route) for route in chosen])

    identity = _identity(policy)
    found: dict[Question, Route] = {}
    for chunk, file in store.compute("trials/*.json", questions, work, inputs=lambda _: identity, title="route"):
        found |= dict(zip(chunk, map(routes.parse, store.folder.read_json(file)), strict=True))
    return [found[question] for question in questions]
