"""The one generation loop: a shared prefill, then cached steps that check drafts where that pays.

A draft never changes a reply: a token is kept only if it is the one that the model picks there.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from drllm_jax import buckets
from drllm_jax.engine import drafts, prefill
from drllm_jax.engine.core import Engine, Request
from drllm_jax.engine.decoding import Batch, next_tokens, pass_rows
from drllm_jax.engine.prefill import Prefill
from drllm_jax.engine.sampling import GREEDY, Sampling
from drllm_jax.engine.scoring import Score, head_tiles, read_scores
from drllm_jax.engine.workspace import Workspace
from drllm_jax.model import backend
from drllm_jax.routes import EXECUTE, REPEAT
from drllm_jax.routing.policy import Plan
from drllm_jax.tasks.tokenizer import Tokens

# A cache starts with room for this many new tokens, and grows when a reply needs more.
_FIRST_ROOM = 128


class Job(NamedTuple):
    # The prefill scores its continuations. A greedy reply that the first of them settles needs no decoding.
    request: Request
    max_new_tokens: int
    is_finished: Callable[[list[int]], bool]
    stream: int = 0  # tells apart the random draws of different jobs
    expected: Tokens = ()  # a likely reply, such as that of a similar route


@dataclasses.dataclass
class Reply:
    job: Job
    index: int  # of the job
    row: int  # in its prefill
    plan: Plan
    scores: list[Score]
    tokens: list[int] = dataclasses.field(default_factory=list)
    is_done: bool = False

    @property
    def length(self) -> int:
        return len(self.job.request.prompt) + len(self.tokens)

    @property
    def room(self) -> int:
        return self.job.max_new_tokens - len(self.tokens)

    def accept(self, picked: Sequence[int], guessed: Sequence[int]) -> list[int]:
        """Takes the model's tokens for as long as those that it was fed, `guessed`, were the same."""
        before = len(self.tokens)
        for token, guess in zip(picked, [*guessed, None], strict=False):
            self.tokens.append(token)
            self.is_done = not self.room or self.job.is_finished(self.tokens)
            if self.is_done or token != guess:
                break
        return self.tokens[before:]


def generate(
    engine: Engine, jobs: Sequence[Job], sampling: Sampling = GREEDY, space: Workspace | None = None
) -> list[Reply]:
    replies = {reply.index: reply for step in steps(engine, jobs, sampling, space) for reply in step}
    return [replies[index] for index in range(len(jobs))]


def steps(
    engine: Engine, jobs: Sequence[Job], sampling: Sampling = GREEDY, space: Workspace | None = None
) -> Iterator[list[Reply]]:
    """Yields the replies that have grown, whenever the host learns of new tokens."""
    for indices, done in prefill.run(engine, [job.request for job in jobs], keep_keys=True, space=space):
        replies = [
            Reply(jobs[index], index, row, *scored, is_done=not jobs[index].max_new_tokens)
            for row, (index, scored) in enumerate(zip(indices, read_scores(done), strict=True))
        ]
        _begin(done, [reply for reply in replies if not reply.is_done], sampling)
        yield replies
        for batch in _batches(engine, [reply for reply in replies if not reply.is_done]):
            yield from _decode(done, batch, sampling)
        del done  # before the next one's tables are made


def _begin(done: Prefill, replies: list[Reply], sampling: Sampling) -> None:
    """Gives each reply its first token, or all of them if a scored continuation settles it."""
    for reply in replies:
        if sampling == GREEDY and reply.scores and reply.scores[0].greedy:
            verified = reply.accept(reply.scores[0].greedy, reply.job.request.continuations[0])
            if not reply.is_done and len(verified) > 1:  # caches hold the prompt alone, so these become a draft
                reply.tokens = verified[:1]
                if reply.job.expected[: len(verified)] != tuple(verified):
                    reply.job = reply.job._replace(expected=tuple(verified))
    waiting = [reply for reply in replies if not reply.tokens]
    for start, size in head_tiles(len(waiting)):
        part = waiting[start : start + size]
        rows, positions, streams = buckets.padded(
            np.array([(reply.row, reply.length - 1, reply.job.stream) for reply in part], np.int32), size
        ).T
        x = done.states(done.last(rows)[:, None])
        tokens, _ = next_tokens(done.engine.vocabulary, x, *done.engine.put((positions[:, None], streams)), sampling)
        for reply, picked in zip(part, np.asarray(tokens).tolist(), strict=False):
            reply.accept(picked, ())


def _capacity(replies: Sequence[Reply], room: int) -> int:
    return buckets.fine_bucket(max(reply.length + min(reply.room, room) for reply in replies), 64)


def _bytes(engine: Engine, replies: Sequence[Reply], capacity: int) -> int:
    counts, size = np.array([reply.plan.route for reply in replies]), buckets.fine_bucket(len(replies))
    return sum(
        pass_rows(members, size) * (capacity * layer.cache // engine.mesh.size + layer.recurrent)
        for count in (EXECUTE, REPEAT)
        for layer, members in zip(engine.layer_footprints, np.sum(counts >= count, axis=0).tolist(), strict=True)
        if members
    )


def _batches(engine: Engine, replies: list[Reply]) -> Iterator[list[Reply]]:
    """Replies of like length, as many as half of the memory budget holds at first."""
    order = sorted(replies, key=lambda reply: -reply.length - min(reply.room, _FIRST_ROOM))
    while order:
        size = _fitting(engine, order[: backend.current().max_rows], _capacity(order[:1], _FIRST_ROOM))
        yield order[:size]
        order = order[size:]


def _fitting(engine: Engine, replies: Sequence[Reply], capacity: int) -> int:
    """How many of the replies fit in caches of that capacity. One always does."""
    size = len(replies)
    while size > 1 and _bytes(engine, replies[:size], capacity) > engine.working_bytes // 2:
        size = buckets.bucket(size) // 2
    return size


def _decode(done: Prefill, replies: list[Reply], sampling: Sampling) -> Iterator[list[Reply]]:
    """Caches grow with the replies. Those that then no longer fit wait, and go on after a prefill of their own."""
    engine, device = done.engine, backend.current()
    rows = np.array([reply.row for reply in replies])
    batch = Batch(
        engine,
        [reply.plan for reply in replies],
        _capacity(replies, _FIRST_ROOM),
        lambda layer, count, wanted, capacity: done.memory(layer, count, rows[wanted], capacity),
    )
    drafters = {reply.index: drafts.Drafter(reply.job.request.prompt, reply.job.expected) for reply in replies}
    for reply in replies:
        drafters[reply.index].add(reply.tokens[0])
    waiting: list[Reply] = []
    while live := [row for row, reply in enumerate(replies) if not reply.is_done]:
        needed = _capacity([replies[row] for row in live], max(drafts.MOST_GUESSES + 1, device.burst))
        if needed > batch.capacity or buckets.fine_bucket(len(live)) <= batch.size // 2:
            capacity = max(needed, batch.capacity)
            fitting = _fitting(engine, [replies[row] for row in live], capacity)
            waiting += [replies[row] for row in live[fitting:]]
            batch, replies = batch.narrowed(live[:fitting], capacity), [replies[row] for row in live[:fitting]]
            live = list(range(fitting))
        # A recurrent state could not take back a wrong guess.
        limits = {row: min(drafts.MOST_GUESSES, replies[row].room - 1) * engine.shares_prefixes for row in live}
        guesses = {row: drafters[replies[row].index].guess(limit) for row, limit in limits.items()}
        width = drafts.best_width(list(guesses.values()), batch.size)
        fed, start, streams = np.zeros((batch.size, width), np.int32), *np.zeros((2, batch.size), np.int32)
        for row, guess in guesses.items():
            tokens = [replies[row].tokens[-1], *(token for token, _ in guess[: width - 1])]
            fed[row, : len(tokens)], start[row], streams[row] = tokens, replies[row].length - 1, replies[row].job.stream
        # Bursts grow with the reply, so that a letter does not pay for eight steps.
        written, room = max(len(replies[row].tokens) for row in live), max(replies[row].room for row in live)
        burst = 1 if width > 1 else min(device.burst, written // 2 + 1, room)
        picked = _run(engine, batch, fed, start, streams, burst, sampling)
        for row in live:
            guessed = fed[row, 1:].tolist() if width > 1 else picked[row]
            for token in replies[row].accept(picked[row], guessed):
                drafters[replies[row].index].add(token)
        yield [replies[row] for row in live]
    del batch
    yield from _resume(engine, waiting, sampling)


def _run(
    engine: Engine,
    batch: Batch,
    fed: np.ndarray,
    start: np.ndarray,
    streams: np.ndarray,
    burst: int,
    sampling: Sampling,
) -> list[list[int]]:
    """Queues `burst` steps, each fed by the one before, and then reads all their tokens at once."""
    tokens, positions, placed = engine.put((fed, start[:, None] + np.arange(fed.shape[1], dtype=np.int32), streams))
    picked = []
    for _ in range(burst):
        tokens, positions = next_tokens(engine.vocabulary, batch.step(tokens, positions), positions, placed, sampling)
        picked.append(tokens)
    return np.hstack(jax.device_get(picked)).tolist()


def _resume(engine: Engine, replies: list[Reply], sampling: Sampling) -> Iterator[list[Reply]]:
    def job(reply: Reply) -> Job:
        written = list(reply.tokens)
        request = Request((*reply.job.request.prompt, *written), reply.plan)
        return Job(request, reply.room, lambda tokens: reply.job.is_finished(written + tokens), reply.job.stream)

    before = [len(reply.tokens) for reply in replies]
    for step in steps(engine, list(map(job, replies)), sampling) if replies else ():
        for rest in step:
            replies[rest.index].tokens[before[rest.index] :] = rest.tokens
            replies[rest.index].is_done = rest.is_done
        yield [replies[rest.index] for rest in step]
