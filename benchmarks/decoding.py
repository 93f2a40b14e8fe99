"""Long replies and long prompts, against `generate` on the dense model."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import inputs
from benchmarks.bench import Bench, compiled, timed, warmed
from benchmarks.stock import Stock
from drllm_jax import routes
from drllm_jax.engine import drafts, generation
from drllm_jax.engine.core import Request
from drllm_jax.engine.generation import Job
from drllm_jax.routing.policy import Plan
from drllm_jax.tasks.tokenizer import Tokens

_REPLY, _PROMPT, _BUDGET = 128, 2000, 0.75


def without_drafts() -> Any:
    """A damaged or random model repeats itself, so its drafts would be right far more often than a real one's."""
    return mock.patch.object(drafts, "MOST_GUESSES", 0)


def replies(bench: Bench) -> None:
    tokenizer = bench.lm.tokenizer
    asked = [[{"role": "user", "content": text}] if tokenizer.is_chat_model else text for text in inputs.REQUESTS]
    prompts = list(map(tokenizer.encode, asked))
    _replies(bench, [[prompt] for prompt in prompts[:2]])
    _replies(bench, [prompts])


def _replies(bench: Bench, batches: list[list[Tokens]]) -> None:
    spec = bench.lm.replicas.spec
    title, dense = f"decode {_REPLY} tokens, batch {len(batches[0])}", routes.dense(spec.num_layers)
    dropped = np.linspace(1, spec.num_layers - 2, spec.num_layers - int(_BUDGET * spec.num_layers)).round()
    scales = np.random.default_rng(0).normal(1, 0.05, (spec.num_layers, 2, spec.width)).astype(np.float32)
    shallow = Plan.gated(routes.edited(dense, dropped.tolist(), routes.SKIP), scales)

    def decode(prompts: Sequence[Tokens], plan: Plan) -> int:
        jobs = [Job(Request(prompt, plan), _REPLY, lambda _: False) for prompt in prompts]
        return sum(len(reply.tokens) for reply in generation.generate(bench.lm.replicas.engines[0], jobs))

    @functools.cache
    def theirs(stock: Stock) -> float:
        cache = "static" if bench.compiles else None
        write = functools.partial(stock.generate, count=_REPLY, eos_token_id=None, cache_implementation=cache)
        # A compiled model still records graphs in its second call.
        seconds = min(warmed(lambda: list(map(write, batches))).seconds for _ in range(1 + bench.compiles))
        return _REPLY * sum(map(len, batches)) / seconds

    def natural() -> int:
        # A reply stops at its end, after which a model would only repeat itself.
        return sum(len(reply.token_ids) for batch in batches for reply in bench.lm.generate(batch, _REPLY))

    def plain() -> int:
        with without_drafts():
            return sum(decode(batch, shallow) for batch in batches[:1])

    stocks = bench.contenders(
        lambda stock: stock.generate([prompt[-8:] for prompt in batches[0]], 8, eos_token_id=None)
    )
    with without_drafts() if bench.is_random else contextlib.nullcontext():
        for name, work in ((title, natural), (f"{title}, {sum(shallow.route)} layers, no drafts", plain)):
            ours = compiled(work)
            bench.compare(name, "tokens", ours.result, ours, stocks, theirs)


def long_prompt(bench: Bench) -> None:
    text = " ".join(example.question for example in inputs.examples("arc", bench.data)[:400])
    prompt = bench.lm.tokenizer.encode(text)[:_PROMPT]

    def theirs(stock: Stock) -> float:
        return _PROMPT / min(timed(lambda: stock.generate([prompt], 1)).seconds for _ in range(2))

    ours = min((timed(lambda: bench.lm.generate([prompt], 1)) for _ in range(2)), key=lambda one: one.seconds)
    stocks = bench.contenders(lambda stock: stock.generate([prompt[:256]], 1))
    bench.compare(f"a prompt of {_PROMPT:,} tokens", "tokens", _PROMPT, ours, stocks, theirs)
