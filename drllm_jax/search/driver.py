"""Runs a search through the store, so that it resumes, and spreads over replicas and hosts."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from drllm_jax import routes
from drllm_jax.engine.core import Engine
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.routes import Route
from drllm_jax.search import labels, mcts, sweep, waves
from drllm_jax.storage import json_line
from drllm_jax.store.chunks import Chunk, Store
from drllm_jax.store.keys import code_digest
from drllm_jax.tasks.prompts import Question

Row = dict[str, Any]
_MCTS_SETTINGS = ("simulations", "exploration", "length_penalty", "random_child")


def relevant_settings(search: Any, seed: int) -> dict[str, Any]:
    """The part of a config's `search` section that its method reads."""
    names = {"focused": ("screen", "edits"), "sweep": (), "mcts": _MCTS_SETTINGS}[search.method]
    settings = {name: search[name] for name in ("method", "chunk_size", *names)}
    return settings | ({"seed": seed} if search.method == "mcts" else {})


def run(store: Store, questions: Sequence[Question], settings: dict[str, Any]) -> Iterator[Row]:
    """Searches whatever is not stored yet. The result streams the rows of `labels.jsonl`."""
    layers = store.replicas.spec.num_layers
    if settings["method"] == "mcts":
        files = _mcts(store, questions, settings["seed"], {name: settings[name] for name in _MCTS_SETTINGS})
    elif settings["method"] == "sweep":
        files = _sweep(store, questions, [routes.dense(layers), *routes.one_edit_routes(layers)], screened=False)
    else:
        screening = sweep.Screening(layers, questions=settings["screen"], survivors=settings["edits"])
        files = _focused(store, questions, screening)
    return _rows(store, files)


def _mcts(store: Store, questions: Sequence[Question], seed: int, options: dict[str, Any]) -> list[str]:
    def search(engine: Engine, chunk: Chunk) -> dict[Question, list[Rollout]]:
        trees = {question: mcts.MCTS(engine.num_layers, seed=f"{seed} {question.id}", **options) for question in chunk}
        return waves.search(engine, store.replicas.tokenizer, trees)

    inputs = [seed, options, code_digest(mcts, waves, routes)]
    return _stored(store, questions, search, inputs, screened=False, title="search")


def _sweep(store: Store, questions: Sequence[Question], tried: list[Route], *, screened: bool) -> list[str]:
    def search(engine: Engine, chunk: Chunk) -> dict[Question, list[Rollout]]:
        return sweep.search(engine, store.replicas.tokenizer, chunk, tried)

    title = f"{'screen' if screened else 'search'} {len(tried)} routes"
    return _stored(store, questions, search, [tried, code_digest(sweep)], screened=screened, title=title)


def _focused(store: Store, questions: Sequence[Question], screening: sweep.Screening) -> list[str]:
    """The first questions narrow the routes down, and the rest run the survivors."""
    files, start = [], 0
    for end, keep in screening.rounds:
        if start < len(questions):
            new = _sweep(store, questions[start:end], screening.next_routes, screened=True)
            screening.narrow((list(map(Rollout.from_json, row["rollouts"])) for row in _rows(store, new)), keep)
            files += new
            start = end
    return files + _sweep(store, questions[start:], screening.next_routes, screened=False)


def _stored(
    store: Store,
    questions: Sequence[Question],
    search: Callable[[Engine, Chunk], dict[Question, list[Rollout]]],
    inputs: list[Any],
    *,
    screened: bool,
    title: str,
) -> list[str]:
    """The files that hold the questions' rows."""

    def work(engine: Engine, chunk: Chunk) -> bytes:
        return b"".join(json_line(labels.record(*found, screened=screened)) for found in search(engine, chunk).items())

    key = [*inputs, screened, code_digest(labels)]
    return [file for _, file in store.compute("chunks/*.jsonl", questions, work, inputs=lambda _: key, title=title)]


def _rows(store: Store, files: Sequence[str]) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(store.folder.read_lines, files))
