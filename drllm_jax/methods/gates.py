"""Gates, learned by gradient through the frozen model: first at full depth, and then ever shallower."""

import dataclasses
import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from drllm_jax import routes
from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods import backprop, batches, lessons, profiles, trainer
from drllm_jax.methods.backprop import Adapter, Params, Passed
from drllm_jax.methods.batches import Lesson
from drllm_jax.methods.trainer import Recipe, Trainer
from drllm_jax.model.attention import Context
from drllm_jax.model.layers import Layer, States
from drllm_jax.routing import domain
from drllm_jax.routing.domain import Domain
from drllm_jax.routing.gates import Gates
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.storage import digest
from drllm_jax.store.checkpoints import Fitted, Progress
from drllm_jax.store.chunks import Store
from drllm_jax.store.keys import code_digest
from drllm_jax.tasks.prompts import Question

# The width that the rates are given for. A wider model has more gates that push the same way.
_WIDTH = 576


@dataclasses.dataclass(frozen=True)
class Gating(Adapter):
    """A gate is a channel's own factor times its sublayer's, so that a whole sublayer can move in a few steps."""

    def __call__(self, layer: Layer, own: Params, x: States, context: Context) -> Passed:
        return Passed(*layer(x, context, own["sublayer"] * own["channel"]))


def trainer_for(replicas: Replicas, scales: np.ndarray, recipe: Recipe) -> Trainer:
    """One that starts from the gates `scales`, [layers, 2, width]."""
    pace = min(_WIDTH / scales.shape[-1], 1) ** 0.5
    initial = [{"sublayer": np.ones((2, 1), np.float32), "channel": own} for own in scales]
    rates = {"sublayer": pace * recipe.learning_rate, "channel": pace * recipe.channel_rate}
    return Trainer(replicas, Gating(), initial, rates)


def fit(
    store: Store,
    train: Sequence[Question],
    tuning: Sequence[Question],
    depths: Sequence[int],
    recipe: Recipe,
    *,
    seed: int,
    foldable: bool,
) -> list[Fitted]:
    """A policy for each of `depths`, which fall from the model's own.

    Each template gets gates of its own, unless they must be `foldable` into one stock model.
    """
    groups = [list(train)] if foldable else profiles.by_template(train)
    ladders = [_ladder(store, group, tuning, depths, recipe, seed) for group in groups]
    return [_joined([ladder[: rung + 1] for ladder in ladders], fallback=not foldable) for rung in range(len(depths))]


def _ladder(
    store: Store,
    train: Sequence[Question],
    tuning: Sequence[Question],
    depths: Sequence[int],
    recipe: Recipe,
    seed: int,
) -> list[Fitted]:
    """One profile's gates at each depth. Each starts from the last, so that one gradual run gives them all."""
    tasks, spec = {question.task for question in train}, store.replicas.spec
    taught = lessons.of(store, train, recipe.most_replies)
    checked = lessons.of(store, [question for question in tuning if question.task in tasks], len(tuning))
    plan = Plan.gated(routes.dense(spec.num_layers), np.ones((spec.num_layers, 2, spec.width), np.float32))
    code = code_digest(sys.modules[__name__], trainer, backprop, batches, profiles, domain)
    asked = [question.prompt for question in train]
    key, rungs = digest(asked, taught, checked, dataclasses.asdict(recipe), seed, code), []
    for depth in depths:
        key = digest(key, depth)
        progress = store.progress("gates", key)
        make = functools.partial(_rung, store, train, taught, checked, plan, depth, recipe, seed, progress)
        rungs.append(store.fitted("gates", key, make, everywhere=True))
        plan = rungs[-1].policy.plans([0])[0]
    return rungs


def _rung(
    store: Store,
    train: Sequence[Question],
    taught: Sequence[Lesson],
    checked: Sequence[Lesson],
    start: Plan,
    depth: int,
    recipe: Recipe,
    seed: int,
    progress: Progress,
) -> Fitted:
    drop, scales, route = sum(start.route) - depth, start.scales, start.route
    notes = {"history": [], "seconds": 0.0, "trained": depth * (scales[0].size + 2), "questions": len(taught)}
    # With no correct reply to learn from, the gates stay 1, and shallower ones keep what the prompts need.
    if taught or drop:
        trained = trainer_for(store.replicas, scales, recipe).fit(
            taught or [Lesson(question.prompt[:1], (question.prompt[1:],)) for question in train],
            checked,
            route,
            steps=drop * recipe.repair_steps or recipe.steps(len(taught)),
            batch_size=recipe.batch_size,
            drop=drop,
            seed=seed,
            progress=progress,
            title=f"gates, {depth} layers",
        )
        scales, route = np.stack([own["sublayer"] * own["channel"] for own in trained.params]), trained.route
        notes |= {"history": trained.history, "seconds": trained.seconds}
    ending = profiles.ending(train, store.replicas.tokenizer)
    known = Domain.stack([profiles.measure(store.replicas.engines[0], train)])
    return Fitted(Policy(gates=Gates(scales[None], np.array([route], np.float32), ending[None], known)), notes)


def _joined(ladders: Sequence[Sequence[Fitted]], fallback: bool) -> Fitted:
    """The last rung of each profile's ladder, with the time and the curve of the whole way there."""
    history: list[dict[str, Any]] = []
    for profile, ladder in enumerate(ladders):
        before = 0
        for rung in ladder:
            history += [entry | {"step": before + entry["step"], "profile": profile} for entry in rung.notes["history"]]
            before += max((entry["step"] for entry in rung.notes["history"]), default=0)
    gates = Gates.join([ladder[-1].policy.gates for ladder in ladders if ladder[-1].policy.gates])
    notes = {name: sum(ladder[-1].notes[name] for ladder in ladders) for name in ("trained", "questions")}
    notes |= {"seconds": sum(rung.notes["seconds"] for ladder in ladders for rung in ladder), "history": history}
    return Fitted(Policy(gates=dataclasses.replace(gates, fallback=fallback)), notes)
