"""Distinct rollouts per second, against transformers' `generate` on the same (question, route) pairs."""

import functools
import random

import torch

from benchmarks import questions
from benchmarks.bench import Bench, seconds
from benchmarks.models import DEVICE, Stock
from drllm_jax import routes
from drllm_jax.search.driver import search_chunk
from drllm_jax.search.mcts import MCTS
from drllm_jax.search.sweep import Sweep
from drllm_jax.tasks.prompts import Question, Tokenizer

# Task, method, questions, and how many of the rollouts PyTorch runs one at a time.
CASES = (
    ("arithmetic", "sweep", 16, 8),
    ("arithmetic", "mcts", 8, 8),
    ("arc", "mcts", 4, 4),
    ("dart", "mcts", 2, 4),
)
BATCH_SIZES = (8, 32) if DEVICE == "cpu" else (64, 256, 1000)


def rollouts(stock: Stock, tokenizer: Tokenizer, asked: list[Question], route: routes.Route) -> list[bool]:
    """Rows end at their stop string, as ours do, and are graded."""
    style = asked[0].style
    width = max(len(question.prompt) for question in asked)

    def has_ended(ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        return torch.tensor([tokenizer.has_ended(row, style.stop) for row in ids[:, width:].tolist()], device=DEVICE)

    options = {"stopping_criteria": [has_ended]} if style.stop else {}
    generated = stock.generate([question.prompt for question in asked], route, style.max_new_tokens, **options)
    verdicts = []
    for question, tokens in zip(asked, generated, strict=True):
        end = next((at + 1 for at, token in enumerate(tokens) if token in tokenizer.stop_tokens), None)
        verdicts.append(
            style.grader.grade(tokenizer.reply(tokens[:end], style.stop), question.example.answer) == "correct"
        )
    return verdicts


def run(bench: Bench) -> None:
    for dtype, lm in bench.ours.items():
        for task, method, count, singles in CASES:
            _case(
                bench,
                dtype,
                questions.ask(task, bench.root, lm.tokenizer),
                method,
                count * bench.scale,
                singles,
            )


def _case(bench: Bench, dtype: str, pool: list[Question], method: str, count: int, singles: int) -> None:
    lm, stock, found = bench.ours[dtype], bench.theirs[dtype], {}
    menu = [routes.dense(lm.num_layers), *routes.one_edit_routes(lm.num_layers)]

    def search() -> None:
        proposers = {q: Sweep(menu) if method == "sweep" else MCTS(lm.num_layers, seed=q.id) for q in pool[:count]}
        found.update(search_chunk(lm.replicas.decoders[0], lm.tokenizer, proposers))

    taken = bench.time(search)
    pairs = [(question, rollout) for question, tried in found.items() for rollout in tried]
    ours, title = len(pairs) / taken, f"search: {pool[0].task}, {method}"
    theirs = functools.partial(rollouts, stock, lm.tokenizer)

    # Each question in turn, so that the sample has the same prompt lengths.
    rng, verdicts = random.Random(0), []
    asked = [pool[index % count] for index in range(singles)]
    sample = [(question, rng.choice(found[question])) for question in asked]
    stock.generate([asked[0].prompt[:4]], menu[0], 1)
    taken = seconds(lambda: verdicts.extend(theirs([question], rollout.route)[0] for question, rollout in sample))
    if dtype == "float32" and verdicts != [rollout.correct for _, rollout in sample]:
        raise SystemExit(f"{title}: the verdicts differ from PyTorch's")
    bench.compare(f"{title}, one generate per rollout", dtype, "rollouts/s", ours, singles / taken)

    # The best case for PyTorch: full batches of one route, although MCTS gives few questions the same one.
    best = 0.0
    for size in BATCH_SIZES:
        batch = [pool[index % count] for index in range(size)]
        taken = seconds(functools.partial(theirs, batch, rng.choice(pairs)[1].route))
        best = max(best, size / taken)
        if taken > 8:  # bound by arithmetic already, so a larger batch only takes longer
            break
    bench.compare(f"{title}, batched generate", dtype, "rollouts/s", ours, best)
