"""Fits the methods that learn from a search, and measures them on searched questions that they have not seen."""

import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy

from drllm_jax import buckets, routes
from drllm_jax.methods import basis, features, fixed, focal, paper, value
from drllm_jax.routes import Route
from drllm_jax.routing import domain
from drllm_jax.routing import policy as policies
from drllm_jax.routing.domain import Domain
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.routing.pooling import ENDING, Pooled
from drllm_jax.routing.routers import Routers
from drllm_jax.search import labels
from drllm_jax.search.labels import Findings
from drllm_jax.statistics import Paired
from drllm_jax.storage import checksum, digest, json_line
from drllm_jax.store import trials
from drllm_jax.store.checkpoints import Fitted
from drllm_jax.store.chunks import Store
from drllm_jax.store.keys import code_digest, describe
from drllm_jax.tasks.prompts import Question

# The first folds are only learned from.
_FOLDS, _FIRST_MEASURED = 10, 2
# The share of the paper's labels that is kept back to measure F1.
_VALIDATION_SHARE = 0.1

# Routers from the questions that a mask marks.
Learner = Callable[[np.ndarray], Routers]


class Searched(NamedTuple):
    fitted: Fitted
    held_out: Paired | None  # the gain over dense on searched questions


def fit(
    store: Store,
    findings: Findings,
    methods: Collection[str],
    train_settings: Mapping[str, Any],
    *,
    knob: float,
    seed: int,
    guard_paper: bool,
) -> dict[str, Searched]:
    """Those of paper, value and fixed that `methods` names, ready to ship. Every host calls this."""
    found, distinct = {}, _Distinct(store, findings)
    if "paper" in methods:
        trained = _fit_paper(store, findings, train_settings, seed)
        assert trained.policy.routers
        routers = dataclasses.replace(trained.policy.routers, knob=knob)
        policy = Policy(routers.guarded(distinct.domain) if guard_paper else routers)
        found["paper"] = Searched(Fitted(policy, trained.notes), None)
    for name in ("value", "fixed"):
        if name in methods:
            found[name] = distinct.fit(name)
    return found


def one_row_each(questions: Sequence[Question]) -> np.ndarray:
    """The first row of each question, however often it is written."""
    return np.sort(np.unique([question.identity for question in questions], return_index=True)[1])


def held_out_routes(learn: Learner, summaries: Any, screened: np.ndarray) -> dict[int, Route]:
    """For rows of distinct questions, the route from routers that learned from screened rows and earlier folds.

    In plain cross-validation a lucky edit wins every fold, on the very questions that then measure it, and a
    test of the summed folds errs too often. Here no question is measured after it has influenced a choice.
    """
    folds = np.where(screened, -1, np.arange(len(screened)) % _FOLDS)
    found: dict[int, Route] = {}
    for fold in range(_FIRST_MEASURED, _FOLDS):
        if len(rows := np.flatnonzero(folds == fold)):
            found.update(zip(rows.tolist(), _routes(learn(folds < fold), summaries, rows), strict=True))
    return found


class _Distinct:
    """Value routers, the fixed route and the fallback learn from one row of each question."""

    def __init__(self, store: Store, findings: Findings):
        rows = one_row_each(findings.questions)
        self.store = store
        self.findings = dataclasses.replace(
            findings,
            questions=[findings.questions[row] for row in rows],
            labels=[findings.labels[row] for row in rows],
            screened=findings.screened[rows],
            correct=findings.correct[rows],
            rewards=findings.rewards[rows],
        )

    @functools.cached_property
    def key(self) -> str:
        findings, code = self.findings, code_digest(sys.modules[__name__], basis, features, fixed, labels, value)
        outcomes = checksum(findings.rewards.tobytes() + findings.screened.tobytes())
        return digest(code, list(map(describe, findings.questions)), findings.searched_routes, outcomes)

    @functools.cached_property
    def summaries(self) -> features.Features:
        return features.load(
            self.store, dict.fromkeys(self.findings.questions, self.findings.searched_routes[0]), windows=None
        )

    @functools.cached_property
    def domain(self) -> Domain:
        summaries = self.summaries

        def measure() -> bytes:
            layers = [domain.measure(summaries[:, layer]) for layer in range(summaries.shape[1])]
            return safetensors.numpy.save(Domain.stack(layers)._asdict())

        return Domain(**safetensors.numpy.load(self.store.once("trials/*.safetensors", measure, inputs=self.key)))

    def fit(self, name: str) -> Searched:
        # All hosts pool the features, and only process 0 goes on to learn.
        findings, summaries, limits = self.findings, self.summaries, self.domain
        learner: Learner = functools.partial(fixed.fit, findings, width=self.store.replicas.spec.width)
        learner = value.ValueModel(findings, summaries).fit if name == "value" else learner

        def learn(rows: np.ndarray) -> Routers:
            return learner(rows).guarded(limits)

        def measure() -> bytes:
            return json_line(list(held_out_routes(learn, summaries, findings.screened).items()))

        everything = np.ones(len(findings.questions), bool)
        fitted = self.store.fitted(name, self.key, lambda: Fitted(Policy(learn(everything)), {}))
        if any(question.style.kind == "text" for question in findings.questions):  # which is never right or wrong
            return Searched(fitted, None)
        chosen = json.loads(self.store.once("trials/*.json", measure, inputs=[self.key, name]))
        return Searched(fitted, self._gain({row: tuple(route) for row, route in chosen}) if chosen else None)

    def _gain(self, chosen: dict[int, Route]) -> Paired:
        """Only routes that the search did not try are run."""
        findings, rows = self.findings, np.array(list(chosen))
        columns = {route: column for column, route in enumerate(findings.searched_routes)}
        after = findings.correct[rows, [columns[route] for route in chosen.values()]]
        untried = {findings.questions[row]: Plan(chosen[row]) for row in rows[np.isnan(after)]}
        rollouts = trials.run(self.store, list(untried), {"chosen": untried}, title="held-out routes")["chosen"]
        after[np.isnan(after)] = [rollout.correct for rollout in rollouts]
        return Paired.of(findings.correct[rows, 0], after)


def _routes(routers: Routers, summaries: Any, rows: np.ndarray) -> list[Route]:
    """From summaries along the dense route, which is all that these routers read before their route is settled."""
    filled = np.resize(rows, buckets.bucket(len(rows)))
    policy, count = jax.device_put(Policy(routers)), len(filled)

    def pooled(layer: int) -> Pooled:
        summary: Any = summaries[filled, layer]
        mean = summary[:, None, summary.shape[1] // 2 :]
        return Pooled(mean, np.ones((count, 1), bool), summary, np.full((count, ENDING), -1))  # type: ignore[arg-type]

    state = policies.start(policy, pooled(0))
    for layer in filter(routers.must_look, range(len(routers.bias))):
        state = policies.step(policy, layer, state, pooled(layer))
    return list(map(tuple, state.route.tolist()[: len(rows)]))


def _fit_paper(store: Store, findings: Findings, settings: Mapping[str, Any], seed: int) -> Fitted:
    recipe = paper.Recipe(**{field.name: settings[field.name] for field in dataclasses.fields(paper.Recipe)})
    rows = findings.sample_labels(settings["max_labels"], fix_share=settings["fix_share"], seed=seed)
    dense = routes.dense(store.replicas.spec.num_layers)
    if not len(rows):
        return Fitted(Policy.fixed(dense, store.replicas.spec.width), {"labels": 0})
    labelled = {findings.questions[row]: findings.labels[row] or dense for row in rows}
    questions, fix_share = list(labelled), float(1 - findings.correct[rows, 0].mean())

    distinct = one_row_each(questions)
    validation = distinct[: round(len(distinct) * _VALIDATION_SHARE)]
    kept_back = {questions[row].identity for row in validation}
    train = np.flatnonzero([question.identity not in kept_back for question in questions])

    windows = features.load(store, labelled, windows=recipe.windows, embeddings_only=recipe.embeddings_only)
    lengths = np.array([len(question.prompt) for question in questions])
    data = paper.Labelled(windows, lengths, np.array(list(labelled.values()), np.int32))
    asked = [[describe(question), route] for question, route in labelled.items()]
    inputs = digest(code_digest(features, focal, paper), dataclasses.asdict(recipe), asked, train.tolist(), seed)

    def make() -> Fitted:
        return paper.fit(data, train, validation, recipe, seed=seed, progress=store.progress("paper", inputs))

    trained = store.fitted("paper", inputs, make)
    return Fitted(trained.policy, trained.notes | {"fix_share": fix_share})
