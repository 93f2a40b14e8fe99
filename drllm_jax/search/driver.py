"""Runs a search: many questions advance together, one batched wave of rollouts at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from drllm_jax import routes
from drllm_jax.inference.rollouts import Rollout, roll_out
from drllm_jax.model.decoder import Decoder
from drllm_jax.routes import Route
from drllm_jax.search import labels
from drllm_jax.search.mcts import MCTS
from drllm_jax.search.store import Chunk, Store
from drllm_jax.search.sweep import Screening, Sweep
from drllm_jax.storage import json_line
from drllm_jax.tasks.prompts import Question, Tokenizer

MCTS_SETTINGS = ("simulations", "exploration", "length_penalty", "random_child")


class Proposer(Protocol):
    def propose(self) -> list[Route]:
        """Routes not yet run, the dense one first of all. None once the search is over."""

    def observe(self, correct: dict[Route, bool]) -> None: ...


def search_chunk(
    decoder: Decoder, tokenizer: Tokenizer, proposers: dict[Question, Proposer]
) -> dict[Question, list[Rollout]]:
    found: dict[Question, list[Rollout]] = {question: [] for question in proposers}
    while pairs := [(question, route) for question, proposer in proposers.items() for route in proposer.propose()]:
        wave = zip(pairs, roll_out(decoder, tokenizer, pairs), strict=True)
        for question, group in itertools.groupby(wave, key=lambda item: item[0][0]):
            rollouts = [rollout for _, rollout in group]
            found[question] += rollouts
            proposers[question].observe({rollout.route: rollout.correct for rollout in rollouts})
    return found


def relevant_settings(search: Any, seed: int) -> dict[str, Any]:
    """The part of a config's `search` section that its method reads."""
    names = {"focused": ("screen", "edits"), "sweep": (), "mcts": MCTS_SETTINGS}[search.method]
    settings = {name: search[name] for name in ("method", "chunk_size", *names)}
    return settings | ({"seed": seed} if search.method == "mcts" else {})


def run(store: Store, questions: Sequence[Question], settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Searches whatever is not stored yet. The result streams the rows of `labels.jsonl`."""
    layers = store.replicas.spec.num_layers

    def stage(part: Sequence[Question], make: Callable[[Question], Proposer], inputs: Any, title: str) -> list[str]:
        def work(decoder: Decoder, chunk: Chunk) -> bytes:
            found = search_chunk(decoder, store.replicas.tokenizer, {question: make(question) for question in chunk})
            screened = title.startswith("screen")
            return b"".join(json_line(labels.record(*item, screened=screened)) for item in found.items())

        stored = store.compute("chunks/*.jsonl", part, work, inputs=lambda _: [settings, inputs], title=title)
        return [file for _, file in stored]

    def sweep(part: Sequence[Question], menu: list[Route], title: str) -> list[str]:
        return stage(part, lambda _: Sweep(menu), menu, f"{title} {len(menu)} routes")

    def rows(files: list[str]) -> Iterator[dict[str, Any]]:
        return itertools.chain.from_iterable(map(store.folder.read_lines, files))

    if settings["method"] == "sweep":
        return rows(sweep(questions, [routes.dense(layers), *routes.one_edit_routes(layers)], "search"))
    if settings["method"] == "mcts":
        options = {name: settings[name] for name in MCTS_SETTINGS}
        return rows(
            stage(
                questions,
                lambda q: MCTS(layers, seed=f"{settings['seed']} {q.id}", **options),
                None,
                "search",
            )
        )

    screening = Screening(layers, questions=settings["screen"], survivors=settings["edits"])
    files: list[str] = []
    start = 0
    for end, keep in screening.rounds:
        if start < len(questions):
            new = sweep(questions[start:end], screening.menu, "screen")
            screening.narrow(([Rollout.from_json(item) for item in row["rollouts"]] for row in rows(new)), keep)
            files, start = files + new, end
    return rows(files + sweep(questions[start:], screening.menu, "search"))
