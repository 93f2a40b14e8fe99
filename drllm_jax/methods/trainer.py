"""The one training loop through the frozen model: for gates, and for the baselines that they are compared with."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
import tqdm

from drllm_jax.engine.core import Engine
from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods import backprop, batches
from drllm_jax.methods.backprop import Adapter, Params, Step
from drllm_jax.methods.batches import Batch, Lesson
from drllm_jax.model import backend
from drllm_jax.routes import Route
from drllm_jax.store import hosts
from drllm_jax.store.checkpoints import Progress

CHECKPOINT_SECONDS = 30.0
_WARMUP, _DECAY_SHARE = 5, 0.4
_OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.scale_by_adam(0.8, 0.99))
_CHECKS = 8
# In nats above the least validation loss. The last check within the first is kept, as so small a lead is mostly
# noise. Training stops once `_PATIENCE` checks in a row are beyond the second.
_NOISE, _OVERFITTED, _PATIENCE = 0.02, 0.1, 2
_FADE_STEPS = 5
# After the first drop of a run, only this many of the cheapest layers are measured again.
_SHORTLIST = 6


@dataclasses.dataclass(frozen=True)
class Recipe:
    batch_size: int
    epochs: float
    min_steps: int
    max_steps: int
    learning_rate: float
    channel_rate: float
    repair_steps: int

    @property
    def most_replies(self) -> int:
        """How many questions the model may answer itself, to learn from. Replies cost more than steps do."""
        return self.max_steps * self.batch_size // 4

    def steps(self, questions: int) -> int:
        return min(max(math.ceil(self.epochs * questions / self.batch_size), self.min_steps), self.max_steps)


class Trained(NamedTuple):
    params: list[Params]
    route: Route
    history: list[dict[str, Any]]
    seconds: float


class _State(NamedTuple):
    """All that a checkpoint needs. Parameters are one flat vector."""

    params: Any
    moments: Any
    best: Any
    strength: Any  # [layers]: 1, or less for a layer that is fading out, or 0
    cost: Any  # [layers]: the rise in loss without each layer, when it was last measured


class Trainer:
    """Replicas and hosts each take a part of every batch, so the result does not depend on the mesh."""

    def __init__(self, replicas: Replicas, adapter: Adapter, initial: list[Params], rates: dict[str, float]):
        """`rates` gives the learning rate for each name in a layer's parameters."""
        self._replicas, self._adapter, self.initial = replicas, adapter, initial
        self._rates = flatten(
            [{name: np.full(len(flatten(own[name])), rates[name]) for name in own} for own in initial]
        )

    def fit(
        self,
        lessons: Sequence[Lesson],
        validation: Sequence[Lesson],
        route: Route,
        *,
        steps: int,
        batch_size: int,
        drop: int = 0,
        seed: int,
        progress: Progress,
        title: str,
    ) -> Trained:
        """Trains along `route`, from which it drops `drop` more layers over the first half of the steps.

        The result is the last check, at the final depth, whose loss on `validation` is about the least.
        """
        flat = flatten(self.initial)
        fresh = _State(flat, _OPTIMISER.init(flat), flat, np.array(route, np.float32), np.zeros(len(route), np.float32))
        state, notes = _resume(progress, fresh)
        drops = [steps * index // (2 * drop) for index in range(drop)]
        settled = drops[-1] + _FADE_STEPS if drops else 0
        steps = max(steps, settled + 1)
        # Checks take about a tenth of the time, but a few are needed to find the turn to overfitting.
        count = min(_CHECKS, max((steps - settled) * batch_size // (4 * len(validation) + 1), 0 if drop else 3))
        count = min(count, (steps - settled) // 8)
        checks = {round(step) for step in np.linspace(steps, settled, count + 1)}
        if self._adapter.penalty:  # an earlier check may owe its loss to work that the penalty has yet to remove
            checks = {steps}
        history, began = notes["history"], time.monotonic() - notes["seconds"]
        stream = batches.stream(lessons, batch_size, [seed, sum(route)])
        stream, saved_at = itertools.islice(stream, notes["step"], None), time.monotonic()
        bar = tqdm.tqdm(desc=title, total=steps, initial=notes["step"], unit="step", disable=not hosts.is_leader())
        with bar:
            for step in range(notes["step"], steps + 1):
                if step in checks:
                    state = self._check(state, validation or lessons[:batch_size], step, notes)
                    bar.set_postfix(validation_loss=f"{history[-1]['validation_loss']:.3f}")
                if step == steps or _has_overfitted(history):
                    break
                for _ in range(drops.count(step)):
                    probe = batches.stream(lessons, batch_size, [seed, sum(route), step + 1])
                    state = self._start_fading(state, next(probe) + next(probe))
                state, loss = self._learn(state, next(stream), _schedule(step, steps))
                notes["losses"].append(loss)
                bar.update()
                if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
                    arrays = {f"leaf{index}": leaf for index, leaf in enumerate(jax.tree.leaves(state))}
                    progress.save(arrays, notes | {"step": step + 1, "seconds": time.monotonic() - began})
                    saved_at = time.monotonic()
        final = tuple(int(strength == 1) for strength in state.strength)
        return Trained(self.unflatten(state.best), final, history, time.monotonic() - began)

    def measure(
        self, params: list[Params], strength: Sequence[float], lessons: Sequence[Lesson], without: Sequence[int] = ()
    ) -> tuple[np.ndarray, np.ndarray]:
        """The mean loss without each layer of `without`, and last with all; and each running layer's mean work."""
        steps = _steps(params, strength)

        def run(engine: Engine, batch: Batch, _: int) -> np.ndarray:
            losses, work = jax.device_get(backprop.losses(engine, self._adapter, steps, batch, without))
            return np.array([*losses, *np.sum(np.multiply(work, batch.real), axis=(1, 2)), batch.real.sum()])

        sums = self._summed(run, lessons, len(without) + len(steps) + 2)
        losses, work = np.split(sums[:-1], [len(without) + 1])
        return losses / sum(lesson.weight for lesson in lessons), work / sums[-1]

    def gradient(
        self, params: list[Params], strength: Sequence[float], lessons: Sequence[Lesson]
    ) -> tuple[float, np.ndarray]:
        """The mean loss, and its gradient as one vector."""
        steps = _steps(params, strength)

        def run(engine: Engine, batch: Batch, weight: int) -> np.ndarray:
            loss, found = jax.device_get(backprop.gradients(engine, self._adapter, steps, batch, weight))
            by_layer = {step.layer: own for step, own in zip(steps, found, strict=True)}
            every = [
                by_layer[index] if index in by_layer else jax.tree.map(np.zeros_like, own)
                for index, own in enumerate(params)
            ]
            return flatten([loss, every])

        means = self._summed(run, lessons, len(self._rates) + 1) / np.float32(sum(one.weight for one in lessons))
        return float(means[0]), means[1:]

    def _learn(self, state: _State, lessons: Sequence[Lesson], pace: float) -> tuple[_State, float]:
        loss, gradient = self.gradient(self.unflatten(state.params), state.strength, lessons)
        faded = np.where(state.strength < 1, np.maximum(state.strength - 1 / _FADE_STEPS, 0), state.strength)
        if np.isfinite(gradient).all():  # one batch that overflows must not spoil the rest
            params, moments = jax.device_get(_update(state.params, state.moments, gradient, pace * self._rates))
            state = state._replace(params=params, moments=moments)
        return state._replace(strength=faded), loss

    def _check(self, state: _State, validation: Sequence[Lesson], step: int, notes: dict[str, Any]) -> _State:
        loss = float(self.measure(self.unflatten(state.params), state.strength, validation)[0][-1])
        is_best = all(loss < entry["validation_loss"] + _NOISE for entry in notes["history"])
        recent, notes["losses"] = notes["losses"], []
        entry = {"step": step, "layers": int(np.sum(state.strength == 1)), "validation_loss": loss}
        notes["history"].append(entry | {"loss": float(np.mean(recent)) if recent else loss})
        return state._replace(best=state.params) if is_best else state

    def _start_fading(self, state: _State, lessons: Sequence[Lesson]) -> _State:
        """Picks the layer whose absence raises the measured loss least."""
        whole, cost = np.flatnonzero(state.strength == 1), state.cost.copy()
        tried = whole[np.argsort(cost[whole])[:_SHORTLIST]] if cost.any() else whole
        losses, _ = self.measure(self.unflatten(state.params), state.strength == 1, lessons, tried.tolist())
        cost[tried] = losses[:-1] - losses[-1]
        strength = state.strength.copy()
        strength[tried[np.argmin(cost[tried])]] = 1 - 1 / _FADE_STEPS
        return state._replace(strength=strength, cost=cost)

    def _summed(
        self, function: Callable[[Engine, Batch, int], np.ndarray], lessons: Sequence[Lesson], size: int
    ) -> np.ndarray:
        """The sum of `function(engine, batch, weight)` over parts that fit a device, and over all hosts."""
        first, layout = self._replicas.engines[0], self._replicas.layout
        shares = first.shares_prefixes and self._adapter.shares_prefixes
        # A part keeps its products if it can. One long lesson goes alone, and is then rematerialised.
        room = max(first.working_bytes // (2 * first.num_layers * first.footprint.products), 128)
        tokens = min(batches.padded_size(room + 1) // 2, 2 * backend.current().tile)
        mine = lessons[jax.process_index() :: jax.process_count()]
        most = math.ceil(len(lessons) / layout.data)
        parts = list(batches.packed(mine, tokens if shares else tokens // 2, most))

        def run(engine: Engine, part: list[Lesson]) -> np.ndarray:
            return function(engine, batches.assemble(part, share_prefixes=shares), sum(one.weight for one in part))

        results = (result.astype(np.float32) for result in self._replicas.map(run, parts))
        return hosts.total(sum(results, np.zeros(size, np.float32)))

    def unflatten(self, flat: np.ndarray) -> list[Params]:
        leaves, tree = jax.tree.flatten(self.initial)
        parts = np.split(flat, np.cumsum([leaf.size for leaf in leaves]))
        return jax.tree.unflatten(tree, [part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=False)])


@jax.jit
def _update(params: Any, moments: Any, gradient: Any, rates: Any) -> tuple[Any, Any]:
    direction, moments = _OPTIMISER.update(gradient, moments)
    return params - rates * direction, moments


def _schedule(step: int, steps: int) -> float:
    """A short warm-up, a constant rate, and a linear decay."""
    return min((step + 1) / _WARMUP, 1, (steps - step) / (_DECAY_SHARE * steps))


def _has_overfitted(history: list[dict[str, Any]]) -> bool:
    losses = [entry["validation_loss"] for entry in history]
    return len(losses) > _PATIENCE and min(losses[-_PATIENCE:]) > min(losses) + _OVERFITTED


def _steps(params: list[Params], strength: Sequence[float]) -> list[Step]:
    pairs = enumerate(zip(params, strength, strict=True))
    return [Step(index, own, np.float32(share)) for index, (own, share) in pairs if share > 1e-3]


def flatten(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=np.float32)


def _resume(progress: Progress, fresh: _State) -> tuple[_State, dict[str, Any]]:
    if (saved := progress.load()) is None:
        return fresh, {"step": 0, "seconds": 0.0, "history": [], "losses": []}
    arrays, notes = saved
    leaves = [arrays[f"leaf{index}"] for index in range(len(arrays))]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves), notes
