"""Running the shipped policy and every baseline on the test questions."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from drllm_jax import routes
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.evaluate import metrics
from drllm_jax.evaluate.metrics import Figures
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.search.labels import Findings
from drllm_jax.statistics import spread
from drllm_jax.store import trials
from drllm_jax.store.chunks import Store
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question

Plans = dict[Question, Plan]
# For each method, its rollout on each question that it applies to.
Outcomes = dict[str, dict[Question, Rollout]]


class Tester:
    """Runs a plan on a question once, however many methods arrive at it."""

    def __init__(self, store: Store, questions: Sequence[Question], *, logprobs: bool = False):
        self._store, self._logprobs = store, logprobs
        self.questions = list(questions)
        self._done: dict[tuple[Question, Plan], Rollout] = {}
        self._decided: dict[str, Plans] = {}

    def plans(self, method: Policy | Plan) -> Plans:
        if isinstance(method, Plan):
            return dict.fromkeys(self.questions, method)
        if method.identity not in self._decided:
            decided = trials.decide(self._store, self.questions, method)
            self._decided[method.identity] = dict(zip(self.questions, decided, strict=True))
        return self._decided[method.identity]

    def run(self, methods: Mapping[str, Plans], *, title: str, limit: int | None = None) -> Outcomes:
        """With `limit`, on that many questions, spread evenly over the tasks."""
        questions = spread(self.questions, limit or len(self.questions))
        # Methods that lack the same questions run together, and so share the layers that they have in common.
        groups, claimed = collections.defaultdict[tuple[Question, ...], dict[str, Plans]](dict), set(self._done)
        for name, plans in methods.items():
            if missing := {q: plans[q] for q in questions if (q, plans[q]) not in claimed}:
                claimed.update(missing.items())
                groups[tuple(missing)][name] = missing
        for asked, group in groups.items():
            found = trials.run(self._store, asked, group, title=title, outputs=True, logprobs=self._logprobs)
            for name, plans in group.items():
                self._done.update(zip(plans.items(), found[name], strict=True))
        return {name: {q: self._done[q, plans[q]] for q in questions} for name, plans in methods.items()}


def shuffled(plans: Plans, seed: int) -> Plans:
    """The same plans on other questions of the task. What they still gain is not due to matching them to prompts."""
    rng = np.random.default_rng(seed)
    result: Plans = {}
    for task in dict.fromkeys(question.task for question in plans):
        own = [question for question in plans if question.task == task]
        result |= {question: plans[own[other]] for question, other in zip(own, rng.permutation(len(own)), strict=True)}
    return result


def figures(questions: Sequence[Question], outcomes: Outcomes) -> dict[str, Figures]:
    """Of every method that applies to all of `questions`."""
    picked = {
        name: [rollouts[question] for question in questions]
        for name, rollouts in outcomes.items()
        if all(question in rollouts for question in questions)
    }
    has_classes = len({question.task for question in questions}) == 1 and questions[0].style.kind == "labels"
    return {
        name: metrics.compare(questions, picked["dense"], rollouts)
        | (metrics.by_class(questions, rollouts) if has_classes else {})
        for name, rollouts in picked.items()
    }


def ceiling(findings: Findings, task: str | None) -> Figures:
    """CoLa's figure (Li et al. 2025): a question counts as right if any searched route got it right."""
    questions = metrics.distinct([question for question in findings.questions if task in (None, question.task)])
    rows = {question: row for row, question in enumerate(findings.questions)}
    dense, verdicts = routes.dense(len(findings.searched_routes[0])), (Verdict.WRONG, Verdict.CORRECT)
    before = [Rollout(dense, verdicts[int(findings.correct[rows[question], 0])]) for question in questions]
    after = [Rollout(label or dense, verdicts[bool(label)]) for label in (findings.labels[rows[q]] for q in questions)]
    unknown = dict.fromkeys(("format_fixes", *(kind.value for kind in metrics.UNREADABLE)))  # the search keeps no text
    return metrics.compare(questions, before, after) | unknown | {"split": "train", "needs_answer": True}


def curve(tester: Tester, rungs: Mapping[int, Mapping[str, Policy | Plan]], dense: Plan, count: int) -> list[Figures]:
    """Dense first, then each depth's methods, on `count` questions. `rungs` is keyed by the layers kept."""
    layers = len(dense.route)
    points = {(layers, "dense"): dense} | {
        (kept, name): method for kept in sorted(rungs, reverse=True) for name, method in rungs[kept].items()
    }
    methods = {f"{name} {kept}": tester.plans(method) for (kept, name), method in points.items()}
    outcomes = list(tester.run(methods, title="depth curve", limit=count).values())
    questions, before = list(outcomes[0]), list(outcomes[0].values())
    return [
        {
            "method": name,
            "budget": kept / layers,
            "layers": kept,
            **metrics.compare(questions, before, [*found.values()]),
        }
        for (kept, name), found in zip(points, outcomes, strict=True)
    ]


def predictions(outcomes: Outcomes) -> Iterator[dict[str, Any]]:
    for question in outcomes["dense"]:
        about = {"id": question.id, "task": question.task, "prompt": question.text, "answer": question.example.answer}
        for method, rollouts in outcomes.items():
            if question in rollouts:
                yield about | {"method": method} | rollouts[question].to_json()
