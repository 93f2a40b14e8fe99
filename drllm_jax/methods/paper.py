"""The paper's routers: focal loss on searched labels, with optax and without the backbone."""

import dataclasses
import functools
import itertools
import math
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from jaxtyping import Array, Bool, Float, Int

from drllm_jax.buckets import padded
from drllm_jax.methods import focal
from drllm_jax.methods.features import Features
from drllm_jax.routes import ACTIONS, EXECUTE
from drllm_jax.routing.policy import Policy
from drllm_jax.routing.routers import Affine, Routers, router_logits
from drllm_jax.store.checkpoints import Fitted, Progress

MLP = tuple[Affine, ...]
CHECKPOINT_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The fields of a config's `train` section that shape and train the routers."""

    windows: int
    hidden: int
    depth: int  # linear maps in a router
    embeddings_only: bool
    gamma: float
    beta: float
    learning_rate: float
    warmup_steps: int
    weight_decay: float
    batch_size: int
    epochs: int


class Batch(NamedTuple):
    windows: Float[np.ndarray, "batch layers windows width"]  # one layer only, if routers read the embeddings
    used: Bool[np.ndarray, "batch windows"]
    labels: Int[np.ndarray, "batch layers"]
    real: Bool[np.ndarray, " batch"]  # false in the rows that fill the last batch


class Labelled(NamedTuple):
    windows: Features | np.ndarray  # [examples, layers, windows, width]
    lengths: np.ndarray  # of the prompts
    labels: np.ndarray  # [examples, layers]

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        filled = padded(rows, size)
        used = np.arange(self.windows.shape[2]) < self.lengths[filled, None]
        return Batch(self.windows[filled, :], used, self.labels[filled], np.arange(size) < len(rows))


def initialise(recipe: Recipe, layers: int, width: int, seed: int) -> MLP:
    """Xavier-uniform weights and zero biases."""
    rng = np.random.default_rng(seed)
    sizes = [width, *[recipe.hidden] * (recipe.depth - 1), 3]
    return tuple(
        Affine(
            rng.uniform(-1, 1, (layers, out, into)).astype(np.float32) * math.sqrt(6 / (into + out)),
            np.zeros((layers, out), np.float32),
        )
        for into, out in itertools.pairwise(sizes)
    )


def optimiser(recipe: Recipe, steps: int) -> optax.GradientTransformation:
    warmup = min(recipe.warmup_steps, steps // 10)
    schedule = optax.warmup_cosine_decay_schedule(0, recipe.learning_rate, warmup, steps)
    return optax.adamw(schedule, weight_decay=recipe.weight_decay)


@jax.jit
def predict(mlp: MLP, batch: Batch) -> Float[Array, "batch layers 3"]:
    rows, _, *rest = batch.windows.shape
    windows = jnp.broadcast_to(batch.windows, (rows, len(mlp[0].bias), *rest))
    return jax.vmap(router_logits, in_axes=(0, 1, None), out_axes=1)(mlp, windows, jnp.asarray(batch.used))


@functools.partial(jax.jit, static_argnames=("recipe", "steps"), donate_argnames="state")
def train_step(
    state: tuple[MLP, optax.OptState], batch: Batch, weights: Float[Array, "3"], recipe: Recipe, steps: int
) -> tuple[tuple[MLP, optax.OptState], Float[Array, ""]]:
    def loss(mlp: MLP) -> Array:
        each = focal.focal_loss(predict(mlp, batch), jnp.asarray(batch.labels), weights=weights, gamma=recipe.gamma)
        return jnp.mean(each, where=batch.real)

    mlp, moments = state
    value, gradients = jax.value_and_grad(loss)(mlp)
    updates, moments = optimiser(recipe, steps).update(gradients, moments, mlp)
    return (optax.apply_updates(mlp, updates), moments), value


def fit(
    data: Labelled, train: np.ndarray, validation: np.ndarray, recipe: Recipe, *, seed: int, progress: Progress
) -> Fitted:
    """Trains on the rows `train`, from `progress` if it holds a state.

    One device does it: routers are small, and the result then does not depend on the number of devices.
    """
    layers, size = data.labels.shape[1], recipe.batch_size
    steps = recipe.epochs * math.ceil(len(train) / size)
    weights = focal.class_weights(data.labels[train], recipe.beta)
    mlp = initialise(recipe, layers, data.windows.shape[-1], seed)
    state, history = (mlp, optimiser(recipe, steps).init(mlp)), []
    if saved := progress.load():
        leaves = [saved[0][f"leaf{index}"] for index in range(len(saved[0]))]
        state, history = jax.tree.unflatten(jax.tree.structure(state), leaves), saved[1]["history"]

    saved_at = time.monotonic()
    for epoch in tqdm.trange(len(history), recipe.epochs, desc="train routers", unit="epoch"):
        order = np.random.default_rng([seed, epoch]).permutation(train)
        values = []
        for start in range(0, len(order), size):
            state, value = train_step(state, data.batch(order[start : start + size], size), weights, recipe, steps)
            values.append(value)
        f1 = _validate(state[0], data, validation, size)
        history.append({"epoch": epoch + 1, "loss": float(np.mean(jax.device_get(values))), "f1": f1})
        if time.monotonic() - saved_at >= CHECKPOINT_SECONDS:
            arrays = {f"leaf{index}": leaf for index, leaf in enumerate(jax.tree.leaves(state))}
            progress.save(arrays, {"history": history})
            saved_at = time.monotonic()

    routers = Routers(
        jax.device_get(state[0]),
        np.zeros((layers, 3), np.float32),
        max_edits=layers,
        windows=recipe.windows,
        embeddings_only=recipe.embeddings_only,
    )
    held_out = data.labels[validation]
    notes = {
        "trained": sum(leaf.size for leaf in jax.tree.leaves(state[0])),
        "labels": len(train),
        "validation_labels": len(validation),
        "class_counts": dict(zip(ACTIONS, np.bincount(data.labels[train].ravel(), minlength=3).tolist(), strict=True)),
        "f1": history[-1]["f1"],
        "always_execute_f1": focal.f1_scores(np.full_like(held_out, EXECUTE), held_out),
        "history": history,
    }
    return Fitted(Policy(routers), notes)


def _validate(mlp: MLP, data: Labelled, rows: np.ndarray, size: int) -> dict[str, float]:
    predicted = np.zeros_like(data.labels[rows])
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        logits = jax.device_get(predict(mlp, data.batch(part, size)))
        predicted[start : start + size] = logits[: len(part)].argmax(-1)
    return focal.f1_scores(predicted, data.labels[rows])
