"""Two baselines for a fixed label set: the commonest label, and dense with a fitted bias for each label."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize, special

from drllm_jax.engine.rollouts import Rollout
from drllm_jax.engine.scoring import FEW_CHOICES
from drllm_jax.routes import SKIP, Route
from drllm_jax.routing.policy import Plan
from drllm_jax.store import trials
from drllm_jax.store.chunks import Store
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokens

_SAMPLE, _SAMPLE_FOR_EACH_LABEL = 256, 8
_RIDGE = 1.0


def has_few_labels(question: Question) -> bool:
    return question.style.kind == "labels" and len(question.options) <= FEW_CHOICES


def majority(train: Sequence[Question], test: Sequence[Question], layers: int) -> dict[Question, Rollout]:
    """It runs no layer."""
    ((label, _),) = collections.Counter(question.gold for question in train).most_common(1)
    return {question: _naming(question, label, (SKIP,) * layers) for question in test}


def calibrated(
    store: Store, train: Sequence[Question], dense: Mapping[Question, Rollout], *, seed: int
) -> dict[Question, Rollout]:
    """`dense` holds the test questions' rollouts, with their log-probabilities where the labels are few."""
    test, plan = list(dense), Plan(next(iter(dense.values())).route)

    def scores(questions: Sequence[Question]) -> np.ndarray:
        asked = list(map(abridged, questions))
        found = trials.run(store, asked, {"dense": plan}, title="calibrate", logprobs=True)["dense"]
        return np.array([rollout.logprobs for rollout in found])

    size = max(_SAMPLE, _SAMPLE_FOR_EACH_LABEL * len(test[0].options))
    sample = [train[row] for row in np.random.default_rng(seed).permutation(len(train))[:size].tolist()]
    scale, biases = fit(scores(sample), np.array([question.gold for question in sample]))
    tested = np.array([dense[question].logprobs for question in test]) if has_few_labels(test[0]) else scores(test)
    labels = np.argmax(scale * tested + biases, axis=1).tolist()
    return {question: _naming(question, label, plan.route) for question, label in zip(test, labels, strict=True)}


def fit(logprobs: np.ndarray, golds: np.ndarray) -> tuple[float, np.ndarray]:
    """The scale and biases under which `softmax(scale * logprobs + biases)` makes the gold labels likeliest.

    The biases are drawn toward those that give every label the same mean score, which needs no gold label.
    """
    mean = logprobs.mean(0)
    centred, wanted = logprobs - mean, np.eye(len(mean))[golds]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scale, biases = weights[0], weights[1:]
        predicted = special.log_softmax(scale * centred + biases, axis=1)
        error = np.exp(predicted) - wanted
        gradient = np.array([np.sum(error * centred), *(error.sum(0) + _RIDGE * biases)])
        return -np.sum(predicted * wanted) + _RIDGE / 2 * biases @ biases, gradient

    bounds = [(0, 1e3), *[(None, None)] * len(mean)]
    weights = optimize.minimize(loss, np.eye(len(mean) + 1)[0], jac=True, method="L-BFGS-B", bounds=bounds).x
    return float(weights[0]), weights[1:] - weights[0] * mean


def abridged(question: Question) -> Question:
    """With many labels, each is scored only up to the token that tells it from the rest, which is far less work."""
    if has_few_labels(question):
        return question
    return dataclasses.replace(question, continuations=_telling_prefixes(question.continuations))


@functools.lru_cache(maxsize=8)
def _telling_prefixes(labels: tuple[Tokens, ...]) -> tuple[Tokens, ...]:
    counts = collections.Counter(label[:size] for label in labels for size in range(1, len(label) + 1))
    return tuple(
        next((label[:size] for size in range(1, len(label)) if counts[label[:size]] == 1), label) for label in labels
    )


def _naming(question: Question, label: int, route: Route) -> Rollout:
    verdict = Verdict.CORRECT if label == question.gold else Verdict.WRONG
    return Rollout(route, verdict, output=question.options[label])
