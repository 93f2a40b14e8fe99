"""Log-probabilities of continuations, and routes on their own."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from drllm_jax.inference import buckets
from drllm_jax.inference.wave import Request, Wave, waves
from drllm_jax.model import backend
from drllm_jax.model.decoder import Decoder, Vocabulary
from drllm_jax.routes import Route
from drllm_jax.tasks.prompts import Tokens


class Score(NamedTuple):
    logprob: float
    greedy: Tokens  # the likeliest token at each position, given the continuation before it
    margin: float  # the least lead of a token's logit over its best rival; above 0, all are greedy


class Scored(NamedTuple):
    route: Route
    scores: list[Score]  # one for each continuation


@jax.jit
def read_logits(
    vocabulary: Vocabulary, x: Float[Array, "tokens width"], targets: Int[Array, " tokens"]
) -> tuple[Float[Array, " tokens"], Int[Array, " tokens"], Float[Array, " tokens"]]:
    logits = vocabulary.logits(x)
    chosen = jnp.take_along_axis(logits, targets[:, None], axis=-1)[:, 0]
    rival = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], -jnp.inf, logits).max(-1)
    return chosen - jax.nn.logsumexp(logits, axis=-1), jnp.argmax(logits, axis=-1), chosen - rival


def read_scores(wave: Wave) -> list[Scored]:
    """Scores a finished wave. The LM head runs only on states whose logits are read."""
    continuations = [tokens for request in wave.requests for tokens in request.continuations]
    targets = np.array([token for tokens in continuations for token in tokens], np.int64)
    logprobs, greedy, margins = [], [], []
    if len(targets):
        entries = np.concatenate([e for row in range(len(wave.requests)) for e in wave.predicting_entries(row)])
        vocab = wave.decoder.spec.vocab
        pairs, inverse = np.unique(wave.slots(entries).astype(np.int64) * vocab + targets, return_inverse=True)
        parts = []
        for start, size in buckets.tiles(len(pairs), backend.current().tile // 4, smallest=8):
            slots, wanted = np.divmod(buckets.padded(pairs[start : start + size], size), vocab)
            parts.append(read_logits(wave.decoder.vocabulary, wave.states(slots), wanted.astype(np.int32)))
        logprobs, greedy, margins = (np.concatenate(c)[inverse].tolist() for c in zip(*parts, strict=True))
    ends = np.cumsum([len(tokens) for tokens in continuations], dtype=int).tolist()
    scores = (
        Score(sum(logprobs[start:end], 0.0), tuple(greedy[start:end]), min(margins[start:end], default=0))
        for start, end in zip([0, *ends], ends, strict=False)
    )
    return [
        Scored(route, [next(scores) for _ in request.continuations])
        for request, route in zip(wave.requests, wave.routes, strict=True)
    ]


def score(decoder: Decoder, requests: Sequence[Request]) -> list[Scored]:
    results: dict[int, Scored] = {}
    for indices, wave in waves(decoder, requests):
        wave.run()
        results.update(zip(indices, read_scores(wave), strict=True))
    return [results[index] for index in range(len(requests))]


def decide_routes(decoder: Decoder, requests: Sequence[Request]) -> list[Route]:
    """Runs layers only for as long as some router may still edit."""
    results: dict[int, Route] = {}
    for indices, wave in waves(decoder, requests):
        while wave.decide():
            wave.advance()
        results.update(zip(indices, wave.routes, strict=True))
    return [results[index] for index in range(len(requests))]
