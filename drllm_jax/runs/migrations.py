"""Opens workdirs of format version 1, which named models and questions by other digests.

Whatever has the name that version 1 would have given this run's gets this run's new name. Labels and checkpoints
stay as they are.
"""

import contextlib
import dataclasses
import hashlib
import inspect
import pathlib
from collections.abc import Sequence
from typing import Any

from drllm_jax.runs.run import Run
from drllm_jax.storage import DamagedError, digest
from drllm_jax.store import searches, shipped
from drllm_jax.store.searches import StoredSearch
from drllm_jax.store.shipped import Selection
from drllm_jax.tasks import graders
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokenizer

_TASKS = ("arithmetic", "arc_easy", "arc_challenge", *(f"dart_{level}" for level in range(1, 6)), "custom")


def find_search(run: Run, config: dict[str, Any] | None) -> StoredSearch | None:
    """The workdir's search, of either version. `config` is its `config.json`, where version 1 described the search."""
    found = StoredSearch.find(run.workdir)
    if not found and config and config["format_version"] == 1 and (labels := run.workdir.checksum(searches.LABELS)):
        found = StoredSearch(config["search"], None, labels)
    if found and has_old_name(found):
        settings = {"search": found.identity["search"]}
        if found.identity == search_identity(run) | settings:
            return dataclasses.replace(found, identity=run.search_identity | settings)
    return found


def has_old_name(search: StoredSearch) -> bool:
    return "tokenizer" not in search.identity


def adopt_selection(run: Run) -> None:
    with contextlib.suppress(DamagedError):  # the train stage makes it again
        found = Selection.find(run.workdir)
        if found and "tokenizer" not in found.model and found.settings == _training_identity(run):
            # Only what ships is needed, and candidates may have been deleted to save space.
            kept = {
                name: stored
                for name, stored in found.checkpoints.items()
                if name == "routed" or run.workdir.exists(f"routers/{stored}.json")
            }
            adopted = dataclasses.replace(found, settings=run.training_identity, model=run.model, checkpoints=kept)
            adopted.write(run.workdir)


def search_identity(run: Run) -> dict[str, Any]:
    return {
        "model": shipped.sampled_fingerprint(run.replicas),
        "dtype": run.model["dtype"],
        "questions": _questions(run.train, run.replicas.tokenizer),
        "search": run.search_settings,
    }


def _training_identity(run: Run) -> str:
    config = run.config
    train = config.train.to_dict() | {"max_labels": {task: config.train.max_labels[task] for task in _TASKS}}
    routing = {name: config.routing[name] for name in ("ship", "budget", "knob")}
    validation = _questions(run.validation, run.replicas.tokenizer)
    return digest(search_identity(run), [train, routing], config.seed, validation)


def _questions(questions: Sequence[Question], tokenizer: Tokenizer) -> str:
    def describe(question: Question) -> list[Any]:
        style, example, text = question.style, question.example, question.text
        answers = example.choices if style.grader is None else [example.answer]
        replies = [style.reply.replace("{answer}", answer) for answer in answers]
        replies = [reply.removeprefix(" ") if style.chat or text[-1:].isspace() else reply for reply in replies]
        continuations = [tokenizer.encode_after(text, reply) for reply in replies]
        grading = [_grader(style.grader), style.stop, style.max_new_tokens]
        return [question.task, example.id, question.prompt, continuations, example.answer, *grading]

    return digest(list(map(describe, questions)))


def _grader(grader: graders.Grader | None) -> str | None:
    if isinstance(grader, graders.Imported):
        file = getattr(inspect.getmodule(grader.function), "__file__", None)
        return grader.path + (hashlib.sha256(pathlib.Path(file).read_bytes()).hexdigest() if file else "")
    if isinstance(grader, graders.Maths):
        return f"Maths(opened={grader.opened!r}, last_number={grader.final})"
    return f"{type(grader).__name__}()" if grader else None
