"""What a search found: the rows of `labels.jsonl`, and their compact form for training."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from drllm_jax import routes
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.errors import InputError
from drllm_jax.routes import Route
from drllm_jax.tasks.prompts import Question


def best_route(rollouts: Iterable[Rollout]) -> Route | None:
    """The paper's label: the shortest correct route. Ties go to fewer edits, then to the likelier answer."""
    ranked = [
        (sum(rollout.route), len(routes.edits(rollout.route)), -(rollout.gold_logprob or 0), rollout.route)
        for rollout in rollouts
        if rollout.correct
    ]
    return min(ranked)[-1] if ranked else None


def record(question: Question, rollouts: Sequence[Rollout], *, screened: bool) -> dict[str, Any]:
    label = best_route(rollouts)
    return {
        "id": question.id,
        "task": question.task,
        "prompt": question.text,
        "answer": question.example.answer,
        "route": label and routes.to_digits(label),
        "screened": screened,
        "rollouts": [rollout.to_json() for rollout in rollouts],
    }


@dataclasses.dataclass(frozen=True)
class Findings:
    """One row for each question. The columns are the routes that questions have in common, dense first."""

    questions: Sequence[Question]
    labels: list[Route | None]  # each question's `best_route`
    screened: np.ndarray  # these questions, or their twins, helped to choose the routes, so are no evidence for them
    searched_routes: list[Route]  # of the columns
    correct: np.ndarray  # NaN where a route was not run
    rewards: np.ndarray  # likewise; `Rollout.soft_reward`
    rollouts: int

    @classmethod
    def gather(cls, questions: Sequence[Question], read: Callable[[], Iterable[dict[str, Any]]]) -> Self:
        counts = collections.Counter(rollout["route"] for row in read() for rollout in row["rollouts"])
        if not counts:
            raise InputError("labels.jsonl is empty; run the search stage again")
        start = routes.dense(len(next(iter(counts))))
        singles = [start, *routes.one_edit_routes(len(start))]
        common = [routes.parse(digits) for digits, count in counts.items() if count >= max(len(questions) / 2, 8)]
        searched_routes = list(dict.fromkeys(singles + sorted(common)))
        columns = {routes.to_digits(route): column for column, route in enumerate(searched_routes)}
        correct, rewards = np.full((2, len(questions), len(searched_routes)), np.nan, np.float32)
        screened = np.zeros(len(questions), bool)
        labels: list[Route | None] = [None] * len(questions)
        index = {question.id: row for row, question in enumerate(questions)}
        for found in read():
            if (row := index.pop(found["id"], None)) is None:
                raise InputError(f"labels.jsonl has a stray question, {found['id']}; run the search stage again")
            labels[row], screened[row] = found["route"] and routes.parse(found["route"]), found["screened"]
            for item in found["rollouts"]:
                if (column := columns.get(item["route"])) is not None:
                    rollout = Rollout.from_json(item)
                    correct[row, column], rewards[row, column] = rollout.correct, rollout.soft_reward
        if index:
            raise InputError(f"labels.jsonl lacks {len(index)} questions; run the search stage again")
        seen = {question.identity for question, was_screened in zip(questions, screened, strict=True) if was_screened}
        screened = np.array([question.identity in seen for question in questions], bool)
        return cls(questions, labels, screened, searched_routes, correct, rewards, counts.total())

    @property
    def gains(self) -> np.ndarray:
        return self.rewards - self.rewards[:, :1]

    @property
    def well_tried(self) -> list[int]:
        """The columns, dense aside, that enough questions ran for something to be learned."""
        tried = np.isfinite(self.rewards).sum(0)
        return [column for column in range(1, len(tried)) if tried[column] >= max(tried[1:].max() / 3, 1)]

    def mean_gains(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Per column. One imagined total loss keeps a route that few questions ran from leading by luck."""
        gains = self.gains[rows]
        return (np.nansum(gains, 0) - 1) / (np.isfinite(gains).sum(0) + 1)

    def sample_labels(self, caps: Mapping[str, int], *, fix_share: float, seed: int) -> np.ndarray:
        """The rows that the paper trains on: at most its task's cap, of which `fix_share` correct an error."""
        rng, kept = np.random.default_rng(seed), []
        for task in dict.fromkeys(question.task for question in self.questions):
            rows = rng.permutation([row for row, q in enumerate(self.questions) if q.task == task and self.labels[row]])
            fixes, others = ([int(row) for row in rows if self.correct[row, 0] == dense] for dense in (0, 1))
            cap = caps.get(task, len(rows))
            balanced = len(others) * fix_share / (1 - fix_share) if others and fix_share < 1 else len(fixes)
            fixes = fixes[: round(min(balanced, cap * fix_share if others and task in caps else cap))]
            kept += fixes + others[: cap - len(fixes)]
        return rng.permutation(np.array(kept, int))
