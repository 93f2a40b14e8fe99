"""Log-probabilities of continuations, and the likeliest among many."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from drllm_jax import buckets
from drllm_jax.engine import prefill
from drllm_jax.engine.core import Engine, Flat, Request
from drllm_jax.engine.prefill import Prefill
from drllm_jax.engine.sampling import top_two
from drllm_jax.engine.workspace import Workspace
from drllm_jax.model import backend
from drllm_jax.routing.policy import Plan
from drllm_jax.tasks.tokenizer import Tokens

# With more choices than this, ruling most of them out by their first token is faster than scoring them all.
FEW_CHOICES = 8


class Score(NamedTuple):
    logprob: float
    greedy: Tokens  # the likeliest token at each position, given the continuation before it
    margin: float  # the least lead of a token's logit over its best rival; above 0, all are greedy


class Scored(NamedTuple):
    plan: Plan
    scores: list[Score]  # one for each continuation


@jax.jit
def read_logits(
    vocabulary: Flat, x: Float[Array, "states width"], rows: Int[Array, " reads"], targets: Int[Array, " reads"]
) -> tuple[Float[Array, " reads"], Int[Array, " reads"], Float[Array, " reads"]]:
    """For the state in each of `rows`: its target's log-probability, its likeliest token, and the target's lead."""
    logits = vocabulary.module.logits(x)
    best, peak, second = top_two(logits)
    total = peak + jnp.log(jnp.exp(logits - peak[:, None]).sum(-1))
    chosen = logits[rows, targets]
    return chosen - total[rows], best[rows], chosen - jnp.where(best[rows] == targets, second[rows], peak[rows])


def head_tiles(count: int) -> list[tuple[int, int]]:
    return list(buckets.tiles(count, backend.current().tile // 4, smallest=backend.current().least_tile // 16))


def read_scores(done: Prefill) -> list[Scored]:
    """The head runs once on each state whose logits are read, however many tokens are read from them."""
    continuations = [tokens for request in done.requests for tokens in request.continuations]
    targets = np.array([token for tokens in continuations for token in tokens], np.int64)
    logprobs, greedy, margins = [], [], []
    if len(targets):
        slots = np.concatenate([slots for row in range(len(done.requests)) for slots in done.predicting(row)])
        slots, state_of = np.unique(slots, return_inverse=True)
        reads, read_of = np.unique(state_of * done.engine.vocab + targets, return_inverse=True)
        rows, wanted = np.array(np.divmod(reads, done.engine.vocab), np.int32)
        parts, sizes = [], []
        for start, size in head_tiles(len(slots)):
            own = slice(*rows.searchsorted([start, start + size]))
            sizes.append(own.stop - own.start)
            x, room = done.states(buckets.padded(slots[start : start + size], size)), buckets.bucket(sizes[-1], 512, 8)
            indices = (buckets.padded(rows[own] - start, room), buckets.padded(wanted[own], room))
            parts.append(read_logits(done.engine.vocabulary, x, *indices))
        logprobs, greedy, margins = (
            np.concatenate([part[:size] for part, size in zip(column, sizes, strict=True)])[read_of].tolist()
            for column in zip(*jax.device_get(parts), strict=True)
        )
    ends = np.cumsum([len(tokens) for tokens in continuations], dtype=int).tolist()
    scores = (
        Score(sum(logprobs[start:end], 0.0), tuple(greedy[start:end]), min(margins[start:end], default=0))
        for start, end in zip([0, *ends], ends, strict=False)
    )
    return [
        Scored(plan, [next(scores) for _ in request.continuations])
        for request, plan in zip(done.requests, done.plans, strict=True)
    ]


def score(engine: Engine, requests: Sequence[Request], space: Workspace | None = None) -> list[Scored]:
    results: dict[int, Scored] = {}
    for indices, done in prefill.run(engine, requests, space=space):
        results.update(zip(indices, read_scores(done), strict=True))
        del done  # before the next one's tables are made
    return [results[index] for index in range(len(requests))]


def likeliest(engine: Engine, requests: Sequence[Request]) -> list[tuple[Plan, int]]:
    """The index of each request's likeliest continuation, exactly as scoring them all would find it.

    A continuation is no likelier than its first token. So those under the likeliest first token are scored, and
    then only those whose first token alone beats the best so far.
    """
    openings = [
        request._replace(continuations=tuple(tokens[:1] for tokens in request.continuations))
        if len(request.continuations) > FEW_CHOICES
        else request
        for request in requests
    ]
    first = score(engine, openings)
    bounds = [np.array([one.logprob for one in scored.scores]) for scored in first]
    exact = [
        np.array([a == b for a, b in zip(opening.continuations, request.continuations, strict=True)])
        for opening, request in zip(openings, requests, strict=True)
    ]
    for is_last_round in (False, True):
        chosen = {}
        for row, (bound, known) in enumerate(zip(bounds, exact, strict=True)):
            bar = bound.max(where=known, initial=-np.inf) if is_last_round else bound.max()
            if len(open_ones := np.flatnonzero(~known & (bound >= bar))):
                chosen[row] = open_ones
        asked = [
            Request(requests[row].prompt, first[row].plan, tuple(requests[row].continuations[i] for i in indices))
            for row, indices in chosen.items()
        ]
        for (row, indices), scored in zip(chosen.items(), score(engine, asked), strict=True):
            bounds[row][indices], exact[row][indices] = [one.logprob for one in scored.scores], True
    return [(scored.plan, int(bound.argmax())) for scored, bound in zip(first, bounds, strict=True)]
