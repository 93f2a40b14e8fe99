"""Advances many questions' trees together, one batched wave of rollouts at a time.

A child route differs from its parent from one layer on, and its reply is often the same. So the passes of each
tree's trunk stay on the device between waves, and a near route's reply is checked instead of being decoded afresh.
"""

import operator
from collections.abc import Iterable, Mapping

from drllm_jax import buckets
from drllm_jax.engine import rollouts
from drllm_jax.engine.core import Engine
from drllm_jax.engine.rollouts import Pair, Played, Rollout
from drllm_jax.engine.workspace import Workspace
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan
from drllm_jax.search.mcts import MCTS
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokenizer, Tokens


def search(engine: Engine, tokenizer: Tokenizer, trees: Mapping[Question, MCTS]) -> dict[Question, list[Rollout]]:
    """Each question's rollouts, the dense one first. A finished question makes room for the next."""
    played: dict[Question, list[Played]] = {question: [] for question in trees}
    # A wave's caches are as long as its longest prompt.
    proposed = {question: trees[question].propose() for question in sorted(trees, key=lambda one: len(one.prompt))}

    def needed(question: Question) -> list[Route]:
        return trees[question].trunk + proposed[question]

    slots = {question: _slots(question, needed(question)) for question in trees}
    capacity, space = _capacity(engine, sum(slots.values())), None
    while proposed:
        group = list(proposed)
        # Recurrent layers share nothing, and one long question may be too much to keep.
        if engine.shares_prefixes and slots[group[0]] <= capacity:
            group = group[next(buckets.groups([slots[question] for question in group], capacity))]
            space = space or Workspace(engine, states=capacity, keys=capacity, remembers=True)
            space.forget_all_but(rollouts.request((one, Plan(route))) for one in group for route in needed(one))
        else:
            space = None
        drafts: dict[Pair, Tokens] = {
            (one, Plan(route)): _draft(route, played[one]) for one in group for route in proposed[one]
        }
        found = rollouts.play(engine, tokenizer, list(drafts), space=space, drafts=drafts)
        for question in group:
            played[question] += [found[question, Plan(route)] for route in proposed[question]]
            trees[question].observe({rollout.route: rollout.correct for rollout, _ in played[question]})
            proposed[question] = trees[question].propose()
            slots[question] = _slots(question, needed(question))
        proposed = {question: routes for question, routes in proposed.items() if routes}
    return {question: [rollout for rollout, _ in own] for question, own in played.items()}


def _slots(question: Question, routes: Iterable[Route]) -> int:
    """One for each token, at the embeddings and in each pass that the routes do not share."""
    passes = {(route[:layer], done) for route in routes for layer, count in enumerate(route) for done in range(count)}
    return (1 + len(passes)) * rollouts.request((question, Plan(()))).size


def _capacity(engine: Engine, wanted: int) -> int:
    """A power of two, as tables have. Half of the memory budget is left for decoding."""
    affordable = engine.working_bytes // 2 // (engine.footprint.state + engine.footprint.cache)
    # Later waves keep a trunk beside their own passes.
    return min(buckets.bucket(2 * wanted), buckets.bucket(affordable + 1) // 2)


def _draft(route: Route, earlier: Iterable[Played]) -> Tokens:
    """The reply of the nearest route so far, which is mostly the parent's."""
    nearest = min(earlier, key=lambda played: sum(map(operator.ne, route, played.rollout.route)), default=None)
    return nearest.reply if nearest else ()
