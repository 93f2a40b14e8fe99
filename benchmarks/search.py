"""Distinct rollouts a second, against transformers' `generate` on a sample of the same (question, route) pairs."""

import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from benchmarks import inputs
from benchmarks.bench import Bench, warmed
from benchmarks.stock import DEVICE, Stock
from drllm_jax import config, routes
from drllm_jax.engine.core import Engine
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.routes import Route
from drllm_jax.search import sweep, waves
from drllm_jax.search.mcts import MCTS
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokenizer

# PyTorch gets a batch of each of these numbers of prompt tokens, and the best counts.
_BATCH_TOKENS = (2048, 6144) if DEVICE == "cpu" else (8192, 32768)
_SINGLES, _WARM_UP = 6, 4


def mcts(
    engine: Engine, tokenizer: Tokenizer, questions: Sequence[Question], simulations: int
) -> dict[Question, list[Rollout]]:
    """With the paper's constants."""
    paper = {name: config.default().search[name] for name in ("exploration", "length_penalty", "random_child")}
    trees = {one: MCTS(engine.num_layers, seed=one.id, simulations=simulations, **paper) for one in questions}
    return waves.search(engine, tokenizer, trees)


def run(bench: Bench, task: str) -> None:
    """Arithmetic is swept, and the paper's tasks get its MCTS."""
    engine, tokenizer, layers = bench.lm.replicas.engines[0], bench.lm.tokenizer, bench.lm.num_layers
    if task == "arithmetic":
        title, tried = "sweep, arithmetic", [routes.dense(layers), *routes.one_edit_routes(layers)]
        search = functools.partial(sweep.search, engine, tokenizer, tried=tried)
    else:
        title = f"MCTS, {task.upper()}, {bench.simulations} simulations"
        search = functools.partial(mcts, engine, tokenizer, simulations=bench.simulations)
    asked = inputs.questions(task, bench.data, tokenizer, bench.questions + _WARM_UP)
    search(asked[-_WARM_UP:])
    ours = warmed(lambda: search(asked[:-_WARM_UP]))
    pairs = [(question, rollout) for question, own in ours.result.items() for rollout in own]
    pairs.sort(key=lambda pair: len(pair[0].prompt))
    # Evenly spread over the prompts' lengths.
    sample = [pairs[len(pairs) * (2 * index + 1) // (2 * _SINGLES)] for index in range(_SINGLES)]

    def one_by_one(stock: Stock) -> float:
        theirs = warmed(lambda: [_verdicts(stock, tokenizer, [one], rollout.route)[0] for one, rollout in sample])
        same = [correct == rollout.correct for correct, (_, rollout) in zip(theirs.result, sample, strict=True)]
        bench.agreement(f"{title}: verdicts", stock, same)
        return len(sample) / theirs.seconds

    # The best case for PyTorch. A full batch shares one route, which MCTS would seldom allow, and is only as wide
    # as the mean prompt, so that padding costs nothing.
    mean = statistics.mean(len(question.prompt) for question, _ in pairs)
    usual = list(dict.fromkeys(question for question, _ in pairs if len(question.prompt) <= mean))[-16:]
    route = sorted((rollout.route for _, rollout in pairs), key=sum)[len(pairs) // 2]

    def batched(stock: Stock) -> float:
        batches = [list(itertools.islice(itertools.cycle(usual), int(tokens / mean) + 1)) for tokens in _BATCH_TOKENS]
        return max(
            len(one) / warmed(functools.partial(_verdicts, stock, tokenizer, one, route)).seconds for one in batches
        )

    for way, rate, rows in (("one generate each", one_by_one, 1), ("batched generate", batched, 16)):
        stocks = bench.contenders(functools.partial(Stock.generate, prompts=[usual[0].prompt] * rows, count=2))
        bench.compare(f"{title}: {way}", "rollouts", len(pairs), ours, stocks, rate)


def _verdicts(stock: Stock, tokenizer: Tokenizer, asked: Sequence[Question], route: Route) -> list[bool]:
    """Rows end at their stop string, and are graded."""
    style, width = asked[0].style, max(len(question.prompt) for question in asked)
    assert style.grader

    def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        ended = [tokenizer.has_ended(row, style.stop, after_text=True) for row in ids[:, width:].tolist()]
        return torch.tensor(ended, device=DEVICE)

    options = {"stopping_criteria": [has_ended]} if style.stop else {}
    generated = stock.generate([question.prompt for question in asked], style.max_new_tokens, route, **options)
    replies = (tokenizer.reply(_until_stop(tokens, tokenizer), style.stop, after_text=True) for tokens in generated)
    return [style.grader.grade(one, q.example.answer) == "correct" for q, one in zip(asked, replies, strict=True)]


def _until_stop(tokens: list[int], tokenizer: Tokenizer) -> list[int]:
    """Without the padding that follows a stop token."""
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in tokenizer.stop_tokens), None)]
