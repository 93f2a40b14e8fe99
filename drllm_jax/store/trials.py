"""Running plans and policies on questions, through the store, so that evaluation resumes and spreads too."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from drllm_jax import routes
from drllm_jax.engine import prefill
from drllm_jax.engine.core import Engine, Request
from drllm_jax.engine.rollouts import Rollout, roll_out
from drllm_jax.routing.gates import BASE
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.storage import json_line
from drllm_jax.store.chunks import Chunk, Store
from drllm_jax.tasks.prompts import Question

_FILES = "trials/*.json"


class Adapted(NamedTuple):
    """A baseline that changes the layers themselves."""

    identity: str
    plan: Plan
    engine: Callable[[Engine], Engine]


# One policy or plan for all questions, or a plan for each.
Method = Policy | Plan | Mapping[Question, Plan] | Adapted


def run(
    store: Store,
    questions: Sequence[Question],
    methods: Mapping[str, Method],
    *,
    title: str,
    outputs: bool = False,
    logprobs: bool = False,
) -> dict[str, list[Rollout]]:
    """Methods run in the same waves, where they share the layers that they have in common, but are stored apart."""
    adapters = {name: method for name, method in methods.items() if isinstance(method, Adapted)}

    @functools.cache
    def adapted(name: str, engine: Engine) -> Engine:
        return adapters[name].engine(engine)

    def work(engine: Engine, chunk: Chunk, names: list[str]) -> list[bytes]:
        together = [(engine, [name for name in names if name not in adapters])]
        apart = [(adapted(name, engine), [name]) for name in names if name in adapters]
        lines: dict[str, bytes] = {}
        for runner, group in together + apart:
            pairs = [(question, _choice(methods[name], question)) for name in group for question in chunk]
            rollouts = iter(roll_out(runner, store.replicas.tokenizer, pairs, outputs=outputs, logprobs=logprobs))
            lines |= {name: json_line([next(rollouts).to_json() for _ in chunk]) for name in group}
        return [lines[name] for name in names]

    def inputs(chunk: Chunk) -> dict[str, Any]:
        return {name: [outputs, logprobs, _identity(method, chunk)] for name, method in methods.items()}

    found: dict[str, dict[Question, Rollout]] = {name: {} for name in methods}
    for chunk, files in store.compute_parts(_FILES, questions, work, inputs=inputs, title=title):
        for name, file in files.items():
            found[name].update(zip(chunk, map(Rollout.from_json, store.folder.read_json(file)), strict=True))
    return {name: [found[name][question] for question in questions] for name in methods}


def decide(store: Store, questions: Sequence[Question], policy: Policy) -> list[Plan]:
    def work(engine: Engine, chunk: Chunk) -> bytes:
        plans = prefill.decide(engine, [Request(question.prompt, policy) for question in chunk])
        return json_line([[routes.to_digits(plan.route), plan.gates_identity] for plan in plans])

    profiles = range(len(policy.gates.routes) if policy.gates else 0)
    scales = {plan.gates_identity: plan.scales for plan in policy.plans([BASE, *profiles])}
    found: dict[Question, Plan] = {}
    for chunk, file in store.compute(_FILES, questions, work, inputs=lambda _: policy.identity, title="route"):
        for question, (route, gates) in zip(chunk, store.folder.read_json(file), strict=True):
            found[question] = Plan(routes.parse(route), gates, scales[gates])
    return [found[question] for question in questions]


def _choice(method: Method, question: Question) -> Policy | Plan:
    if isinstance(method, Adapted):
        return method.plan
    return method[question] if isinstance(method, Mapping) else method


def _identity(method: Method, chunk: Chunk) -> list[str]:
    adapter = [method.identity] if isinstance(method, Adapted) else []
    return adapter + [_choice(method, question).identity for question in chunk]
