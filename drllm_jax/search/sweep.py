"""Sweeps: the same routes for every question, with no early stop."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from drllm_jax import routes
from drllm_jax.engine.core import Engine
from drllm_jax.engine.rollouts import Rollout, roll_out
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokenizer

# Chosen by the mean alone. A label is the shortest correct route, so a harmless skip counts even if it never helps.
_MILD_SKIPS = 3
# Routers avoid much of an edit's harm, so harm counts for less than help.
_HARM = 0.5


def search(
    engine: Engine, tokenizer: Tokenizer, questions: Sequence[Question], tried: Sequence[Route]
) -> dict[Question, list[Rollout]]:
    """Each question's rollouts, in the order of `tried`."""
    found = iter(roll_out(engine, tokenizer, list(itertools.product(questions, map(Plan, tried)))))
    return {question: list(itertools.islice(found, len(tried))) for question in questions}


class Screening:
    """Successive halving of the one-edit routes, so that most questions run only those that can help."""

    def __init__(self, num_layers: int, *, questions: int, survivors: int):
        self._dense = routes.dense(num_layers)
        self._alive = routes.one_edit_routes(num_layers)
        self._gains: dict[Route, list[float]] = {}
        self._finished = 0
        # Per round: the question that it ends before, and the routes that outlive it.
        kept = np.geomspace(len(self._alive), min(survivors, len(self._alive)), 4)[1:].round().astype(int)
        ends = (max(questions // 8, 1), max(3 * questions // 8, 2), questions)
        self.rounds = list(zip(ends, kept.tolist(), strict=True))

    @property
    def next_routes(self) -> list[Route]:
        """The routes to run next, the dense one first."""
        return [self._dense, *sorted(self._alive)]

    def narrow(self, searched: Iterable[Sequence[Rollout]], keep: int) -> None:
        """Takes a round's rollouts, each question's dense one first."""
        for dense, *others in searched:
            for rollout in others:
                self._gains.setdefault(rollout.route, []).append(rollout.soft_reward - dense.soft_reward)
        by_mean = sorted(self._alive, key=lambda route: -np.mean(self._gains[route]))
        single = [route for route in by_mean if len(routes.edits(route)) == 1]
        mild = [route for route in single if routes.SKIP in route][: min(_MILD_SKIPS, keep // 2)]
        promising = sorted(single, key=lambda route: -self._promise(route))
        # A route of several edits can only be a fixed route, so it stays while it is the best on average.
        leader = [route for route in by_mean[:1] if route not in single]
        self._alive = list(dict.fromkeys(mild + promising))[:keep] + leader
        self._finished += 1
        if self._finished == len(self.rounds) - 1:  # the last round also tries the best edits in pairs
            self._alive += _combinations(single[:3])

    def _promise(self, route: Route) -> float:
        gains = np.array(self._gains[route])
        return float(np.mean(np.where(gains > 0, gains, _HARM * gains)))


def _combinations(singles: Sequence[Route]) -> list[Route]:
    return [
        routes.edited(first, [layer], second[layer])
        for first, second in itertools.combinations(singles, 2)
        for layer in routes.edits(second)
        if first[layer] == routes.EXECUTE and routes.is_legal(routes.edited(first, [layer], second[layer]))
    ]
