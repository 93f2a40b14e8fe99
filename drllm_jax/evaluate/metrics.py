"""One method's figures against dense: accuracy for questions, and perplexity for text."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from drllm_jax import statistics
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.errors import InputError
from drllm_jax.statistics import Paired, PairedText
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question

Figures = dict[str, Any]
UNREADABLE = (Verdict.UNPARSED, Verdict.TRUNCATED, Verdict.TIMED_OUT)


def distinct(questions: Sequence[Question]) -> list[Question]:
    """The first of each set of twins. A question is one piece of evidence, however often it is written."""
    first: dict[Any, Question] = {}
    for question in questions:
        first.setdefault(question.identity, question)
    return list(first.values())


def is_text(questions: Sequence[Question]) -> bool:
    kinds = {question.style.kind == "text" for question in questions}
    if len(kinds) > 1:
        raise InputError("plain text is measured by perplexity, so it cannot share a run with questions")
    return True in kinds


def paired(questions: Sequence[Question], before: Sequence[Rollout], after: Sequence[Rollout]) -> Paired | PairedText:
    if is_text(questions):
        return PairedText.of(_logprobs(before), _logprobs(after), _lengths(questions))
    return Paired.of((rollout.correct for rollout in before), (rollout.correct for rollout in after))


def mean_layers(rollouts: Sequence[Rollout]) -> float:
    return float(np.mean([sum(rollout.route) for rollout in rollouts]))


def compare(questions: Sequence[Question], dense: Sequence[Rollout], method: Sequence[Rollout]) -> Figures:
    change, layers = paired(questions, dense, method), mean_layers(method)
    is_dense = all(old is new for old, new in zip(dense, method, strict=True))
    figures = {
        "n": change.n,
        "accuracy": None,
        "mean_layers": layers,
        "layer_share": layers / len(dense[0].route),
        "delta": change.delta,
        "delta_ci95": [0.0, 0.0] if is_dense else list(change.interval()),
        "distinct_routes": len({rollout.route for rollout in method}),
    }
    if isinstance(change, PairedText):
        return figures | {"perplexity": math.exp(min(-sum(_logprobs(method)) / sum(_lengths(questions)), 700))}
    verdicts = collections.Counter(rollout.verdict for rollout in method)
    return figures | {
        "accuracy": verdicts[Verdict.CORRECT] / change.n,
        "mcnemar_p": change.mcnemar_p,
        "fixed": change.fixed,
        "broken": change.broken,
        "format_fixes": sum(map(_is_format_fix, questions, dense, method)),
        **{kind.value: verdicts[kind] for kind in UNREADABLE},
    }


def by_class(questions: Sequence[Question], method: Sequence[Rollout]) -> Figures:
    """For questions with one label set: each label's recall and precision, and the mean F1 of those that occur."""
    golds = collections.Counter(question.options[question.gold] for question in questions)
    named = collections.Counter(rollout.output for rollout in method)
    right = collections.Counter(rollout.output for rollout in method if rollout.correct)
    classes = {
        label: {
            "n": golds[label],
            "recall": right[label] / golds[label] if golds[label] else None,
            "precision": right[label] / named[label] if named[label] else None,
        }
        for label in questions[0].options
    }
    f1 = [2 * right[label] / (golds[label] + named[label]) for label in golds]
    return {"macro_f1": float(np.mean(f1)), "classes": classes}


def at_chance(questions: Sequence[Question], rollouts: Sequence[Rollout]) -> float | None:
    """What guessing scores, unless the rollouts are clearly better. With labels, one guesses the commonest."""
    if is_text(questions):
        return None
    counts = collections.defaultdict[str, collections.Counter[int]](collections.Counter)
    for question in questions:
        counts[question.task][question.gold] += 1

    def chance(question: Question) -> float:
        if question.style.kind == "labels":
            return max(counts[question.task].values()) / counts[question.task].total()
        return 1 / len(question.example.choices) if question.example.choices else 0.0

    chances = list(map(chance, questions))
    correct = sum(rollout.correct for rollout in rollouts)
    return None if statistics.beats_chance(correct, chances) else float(np.mean(chances))


def _is_format_fix(question: Question, before: Rollout, after: Rollout) -> bool:
    grader, example = question.style.grader, question.example
    if grader is None or before.correct or not after.correct:
        return False
    return any(grader.mentions(before.output or "", answer) for answer in (example.answer, *example.accepted))


def _logprobs(rollouts: Sequence[Rollout]) -> list[float]:
    return [rollout.gold_logprob or 0.0 for rollout in rollouts]


def _lengths(passages: Sequence[Question]) -> list[int]:
    return [len(passage.continuations[0]) for passage in passages]
