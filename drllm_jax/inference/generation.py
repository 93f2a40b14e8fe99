"""The one generation loop: a shared prefill, then cached steps with a route in each row."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from drllm_jax.inference import buckets
from drllm_jax.inference.sampling import GREEDY, Sampling, sample
from drllm_jax.inference.scoring import Score, read_scores
from drllm_jax.inference.wave import Request, Wave
from drllm_jax.model import backend, cache, memory
from drllm_jax.model.cache import Cursor, LayerCache
from drllm_jax.model.decoder import Decoder, Vocabulary
from drllm_jax.model.sharding import constrain, sharding
from drllm_jax.routes import SKIP, Route

# A cache starts with room for this many new tokens, and grows when a reply needs more.
_FIRST_ROOM = 128


class Job(NamedTuple):
    request: Request  # its continuations, if any, are scored by the same prefill
    max_new_tokens: int
    is_finished: Callable[[list[int]], bool]
    stream: int = 0  # tells apart the random draws of different jobs


class Generated(NamedTuple):
    tokens: list[int]
    route: Route
    scores: list[Score]


class Rows(NamedTuple):
    """What the device knows of a batch, beside its caches."""

    tokens: Int[Array, " rows"]
    cursor: Cursor
    counts: list[Int[Array, " rows"]]  # per layer
    streams: Int[Array, " rows"]


@functools.partial(jax.jit, static_argnames="sampling")
def _next_tokens(
    vocabulary: Vocabulary,
    x: Float[Array, "rows 1 width"],
    cursor: Cursor,
    streams: Int[Array, " rows"],
    sampling: Sampling,
) -> tuple[Int[Array, "rows 1"], Cursor]:
    cursor = cursor._replace(column=cursor.column + 1)
    tokens = sample(vocabulary.logits(x[:, 0]), streams, cursor.column - cursor.start, sampling)
    return jax.tree.map(lambda part: constrain("residual", part, vocabulary.mesh), (tokens[:, None], cursor))


def step(
    decoder: Decoder, rows: Rows, caches: list[LayerCache], sampling: Sampling
) -> tuple[Int[Array, "rows 1"], Cursor, list[LayerCache]]:
    x, caches = decoder(rows.tokens, rows.counts, caches, rows.cursor)
    tokens, cursor = _next_tokens(decoder.vocabulary, x, rows.cursor, rows.streams, sampling)
    return tokens, cursor, caches


fused_step = jax.jit(step, static_argnames="sampling", donate_argnames="caches")


def generate(decoder: Decoder, jobs: Sequence[Job], sampling: Sampling = GREEDY) -> list[Generated]:
    results: dict[int, Generated] = {}
    for indices in _batches(decoder, jobs):
        batch = [jobs[index] for index in indices]
        results.update(zip(indices, _generate_batch(decoder, batch, sampling), strict=True))
    return [results[index] for index in range(len(jobs))]


def _batches(decoder: Decoder, jobs: Sequence[Job]) -> Iterator[list[int]]:
    """Jobs of like length, as many as the memory budget holds once their caches are full."""
    per_token = memory.cache_bytes(decoder.spec, decoder.dtype, decoder.mesh.size)
    budget = decoder.working_bytes // (per_token + memory.state_bytes(decoder.spec))
    needs = [buckets.fine_bucket(len(job.request.prompt) + job.max_new_tokens, 32) for job in jobs]
    order = sorted(range(len(jobs)), key=lambda index: (-needs[index], jobs[index].request.prompt))
    while order:
        fitting = max(min(budget // needs[order[0]], backend.current().max_rows), 1)
        size = next(size for size in range(fitting, 0, -1) if buckets.fine_bucket(size) == size)
        yield order[:size]
        order = order[size:]


def _generate_batch(decoder: Decoder, jobs: list[Job], sampling: Sampling) -> list[Generated]:
    device, longest = backend.current(), max(job.max_new_tokens for job in jobs)
    wave = Wave(decoder, [job.request for job in jobs])
    # The job in each row. Filler rows repeat job 0, and like finished rows they skip every layer.
    seats = buckets.padded(np.arange(len(jobs)), buckets.fine_bucket(len(jobs)))
    column = int(wave.lengths.max())
    starts = column - wave.lengths
    capacity = buckets.fine_bucket(column + min(longest, _FIRST_ROOM), 32)
    entries = wave.prompt_entries(seats, np.arange(capacity) - starts[seats, None])
    caches = [wave.advance_into_cache(entries) for _ in range(decoder.spec.num_layers)]
    scored = read_scores(wave)
    counts = np.array(wave.routes, np.int32)
    streams = np.array([job.stream for job in jobs], np.int32)
    last = wave.states(wave.slots(entries[:, column - 1 : column]))
    del wave

    def put(tree: Any) -> Any:
        return jax.device_put(tree, sharding("residual", (), decoder.mesh))

    def cursor_at(column: int) -> Cursor:
        return Cursor(*put((starts[seats], np.int32(column))))

    fresh = [_next_tokens(decoder.vocabulary, last, cursor_at(column - 1), put(streams[seats]), sampling)[0]]
    outputs: list[list[int]] = [[] for _ in jobs]
    live = [row for row, job in enumerate(jobs) if job.max_new_tokens]
    rows, active = None, 0
    while True:
        for tokens in jax.device_get(fresh):
            for row in live:
                outputs[seats[row]].append(int(tokens[row, 0]))
            live = [row for row in live if not _is_done(jobs[seats[row]], outputs[seats[row]])]
        if not live:
            return [Generated(tokens, *result) for tokens, result in zip(outputs, scored, strict=True)]

        steps = min(device.burst, longest - len(outputs[seats[live[0]]]))
        shrink, grow = len(live) <= len(seats) // 4, column + steps > capacity
        if shrink or grow:
            size = buckets.bucket(len(live), base=4) if shrink else len(seats)
            kept = buckets.padded(np.array(live, np.int32), size)
            capacity = buckets.fine_bucket(column + steps, capacity) if grow else capacity
            for layer in range(len(caches)):
                caches[layer] = cache.resize(caches[layer], kept, capacity, decoder.mesh)
            seats, tokens, live, rows = seats[kept], tokens[kept], list(range(len(live))), None
        if rows is None or len(live) != active:
            running = np.where(np.isin(np.arange(len(seats)), live)[:, None], counts[seats], SKIP)
            rows, active = put(Rows(tokens, cursor_at(column), list(running.T), streams[seats])), len(live)
        fresh = []
        for _ in range(steps):
            new, cursor, caches = (fused_step if device.fuse_layers else step)(decoder, rows, caches, sampling)
            rows = rows._replace(tokens=new, cursor=cursor)
            fresh.append(new)
        column += steps


def _is_done(job: Job, tokens: list[int]) -> bool:
    return len(tokens) >= job.max_new_tokens or job.is_finished(tokens)
