"""How long the shipped policy takes beside dense, on the run's own device."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from drllm_jax import buckets
from drllm_jax.engine.core import Engine
from drllm_jax.engine.rollouts import roll_out
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokenizer

NEW_TOKENS = 32  # replies are cut here, or a reasoning task would take minutes
QUESTIONS = 32
_ALONE = 4  # questions that are timed one by one
_SECONDS = 1.5  # for each of the two measurements
_ROUNDS = 7


def measure(
    engine: Engine, tokenizer: Tokenizer, questions: Sequence[Question], methods: Mapping[str, Policy | Plan]
) -> dict[str, Any]:
    """For each method, the seconds for a question asked alone, and the questions a second in a batch.

    A policy's decision is part of its time. On a slow device, fewer questions are used.
    """
    is_cut = any(question.style.max_new_tokens > NEW_TOKENS for question in questions)
    questions = list(map(_shortened, questions))

    def answering(batches: Sequence[Sequence[Question]]) -> dict[str, Callable[[], object]]:
        def job(method: Policy | Plan) -> Callable[[], object]:
            return lambda: [roll_out(engine, tokenizer, [(q, method) for q in one], outputs=True) for one in batches]

        return {name: job(method) for name, method in methods.items()}

    first = next(iter(answering([questions[:1]]).values()))
    first()
    affordable = max(int(_SECONDS / _seconds(first)), 1)
    alone = questions[: min(max(affordable // 4, 1), _ALONE)]
    batch = questions[: max(buckets.bucket(affordable), 4)]
    single, batched = alternate(answering([[question] for question in alone])), alternate(answering([batch]))
    figures = {
        name: {"seconds_per_question": single[name] / len(alone), "questions_per_second": len(batch) / batched[name]}
        for name in methods
    }
    device = engine.mesh.devices.flat[0].device_kind
    return {"device": device, "batch": len(batch), "cut_replies": is_cut, **figures}


def alternate(jobs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Each job's median seconds once it is warm. They take turns, so that a change of load falls on all alike."""
    for job in jobs.values():
        job()
    times, order = {name: list[float]() for name in jobs}, list(jobs)
    for done in range(_ROUNDS):
        spent = sum(map(sum, times.values()))
        # A second round evens out the order, and is given up only where the first was long.
        if spent > (_SECONDS if done >= 2 else 4 * _SECONDS):
            break
        for name in order:
            times[name].append(_seconds(jobs[name]))
        order.reverse()
    return {name: statistics.median(found) for name, found in times.items()}


def _seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def _shortened(question: Question) -> Question:
    style = dataclasses.replace(question.style, max_new_tokens=min(question.style.max_new_tokens, NEW_TOKENS))
    return dataclasses.replace(question, style=style)
