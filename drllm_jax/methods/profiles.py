"""Which prompts a set of gates is for: those that end in its template and resemble its training prompts."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from drllm_jax import buckets
from drllm_jax.engine.core import Engine, embed
from drllm_jax.model import backend
from drllm_jax.routing import domain
from drllm_jax.routing.domain import Domain
from drllm_jax.routing.pooling import ENDING, pool
from drllm_jax.tasks import prompts
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokenizer

_SAMPLE = 4096
# Questions that end unlike each other, so that what all training questions share is not taken for the template.
_PROBES = ("a", "1", "b?", "c.", 'd"', "e)", "f ", "g\n")


def by_template(questions: Sequence[Question]) -> list[list[Question]]:
    """Tasks that are asked alike share their gates, since nothing in a prompt tells them apart for sure."""
    groups: dict[object, list[Question]] = {}
    for question in questions:
        groups.setdefault(question.style, []).append(question)
    return list(groups.values())


def ending(questions: Sequence[Question], tokenizer: Tokenizer) -> np.ndarray:
    """[ENDING]: the last tokens of the template, last first, and then -1."""
    first = questions[0]
    probes = [
        dataclasses.replace(first.example, question=text, choices=tuple(one + text for one in first.example.choices))
        for text in _PROBES
    ]
    asked = [*questions, *prompts.ask_all(first.task, probes, first.style, tokenizer)]
    shared = prompts.shared_opening(question.prompt[: -ENDING - 1 : -1] for question in asked)
    return buckets.padded(np.array(shared, np.float32), ENDING, -1)


def measure(engine: Engine, questions: Sequence[Question]) -> Domain:
    """Of the prompts' mean embeddings. Passages of plain text have no prompt to judge, so all fit."""
    if not questions[0].example.question:
        return Domain(np.zeros(engine.width), np.ones(engine.width), [np.inf])
    return domain.measure(mean_embeddings(engine, questions[:_SAMPLE]))


def mean_embeddings(engine: Engine, questions: Sequence[Question]) -> np.ndarray:
    means, lengths = np.zeros((len(questions), engine.width), np.float32), [len(one.prompt) for one in questions]
    for indices, count, width in buckets.by_length(lengths, 8 * backend.current().tile):
        tokens, real = buckets.padded_rows([questions[index].prompt for index in indices], count, width)
        pooled = pool(embed(engine.vocabulary, tokens), tokens, np.tile(np.arange(width), (count, 1)), real, 1)
        means[indices] = np.asarray(pooled.summary)[: len(indices), engine.width :]
    return means
