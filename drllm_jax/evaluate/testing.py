"""The shipped routers and every baseline, on the test questions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from drllm_jax import routes
from drllm_jax.evaluate import baselines, budget, metrics, trials
from drllm_jax.evaluate.candidates import Candidates
from drllm_jax.evaluate.metrics import Figures
from drllm_jax.evaluate.selection import Choice
from drllm_jax.inference.rollouts import Rollout
from drllm_jax.model.router import Policy
from drllm_jax.search.labels import Findings
from drllm_jax.search.store import Store
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question

Outcomes = dict[str, list[Rollout]]


def run(
    store: Store, test: Sequence[Question], policies: Mapping[str, Policy], influence: np.ndarray, seed: int
) -> Outcomes:
    layers = len(influence)
    chosen = trials.decide(store, test, policies["routed"])
    drop = baselines.layers_to_drop(layers, float(np.mean([sum(route) for route in chosen])))
    methods: dict[str, trials.Method] = {
        "dense": routes.dense(layers),
        "routed": dict(zip(test, chosen, strict=True)),
        **{name: policies[name].fixed_route or policies[name] for name in ("paper", "value", "fixed")},
        "shuffled": baselines.shuffled(test, chosen, seed),
        "shortgpt": baselines.shortgpt(influence, drop),
        "early_exit": baselines.early_exit(layers, drop),
    }
    return trials.run(store, test, methods, title="test", outputs=True)


def figures(test: Sequence[Question], outcomes: Outcomes, findings: Findings, task: str | None) -> dict[str, Figures]:
    """Every method's figures on one task, or on all together."""
    rows = [row for row, question in enumerate(test) if task in (None, question.task)]
    picked = {name: [rollouts[row] for row in rows] for name, rollouts in outcomes.items()}
    questions = [test[row] for row in rows]
    results = {name: metrics.compare(questions, picked["dense"], rollouts) for name, rollouts in picked.items()}
    return results | {metrics.CEILING: _ceiling(findings, task)}


def _ceiling(findings: Findings, task: str | None) -> Figures:
    """CoLa's figure (Li et al. 2025): a question counts as right if any searched route got it right."""
    rows = [row for row, question in enumerate(findings.questions) if task in (None, question.task)]
    dense, verdicts = findings.menu[0], (Verdict.WRONG, Verdict.CORRECT)
    before = [Rollout(dense, verdicts[int(findings.correct[row, 0])]) for row in rows]
    after = [Rollout(findings.labels[row] or dense, verdicts[bool(findings.labels[row])]) for row in rows]
    unknown = dict.fromkeys(("format_fixes", "unparsed", "truncated", "timed_out"))  # the search keeps no text
    known = metrics.compare([findings.questions[row] for row in rows], before, after)
    return known | unknown | {"split": "train", "needs_answer": True}


def budget_sweep(
    candidates: Candidates,
    store: Store,
    budgets: Sequence[float],
    validation: Sequence[Question],
    test: Sequence[Question],
    influence: np.ndarray,
) -> list[dict[str, Any]]:
    """For each budget, what a run would ship, beside ShortGPT and early exit at no more depth."""
    layers = len(influence)
    dense = Choice("dense", Policy.fixed(candidates.dense, candidates.width), "", {})
    methods: dict[str, trials.Method] = {"dense": candidates.dense}
    for share in (share for share in budgets if 1 <= share * layers < layers):
        drop = baselines.layers_to_drop(layers, share * layers)
        methods[f"routed {share}"] = budget.choose(candidates, share, validation, dense).policy
        methods[f"shortgpt {share}"] = baselines.shortgpt(influence, drop)
        methods[f"early_exit {share}"] = baselines.early_exit(layers, drop)
    if len(methods) == 1:
        return []
    found = trials.run(store, test, methods, title="budget sweep")
    return [
        {"method": method, "budget": float(share or 1), **metrics.compare(test, found["dense"], rollouts)}
        for name, rollouts in found.items()
        for method, _, share in [name.partition(" ")]
    ]


def predictions(test: Sequence[Question], outcomes: Outcomes) -> Iterator[dict[str, Any]]:
    for row, question in enumerate(test):
        about = {
            "id": question.id,
            "task": question.task,
            "prompt": question.text,
            "answer": question.example.answer,
        }
        for method, rollouts in outcomes.items():
            yield about | {"method": method} | rollouts[row].to_json()
