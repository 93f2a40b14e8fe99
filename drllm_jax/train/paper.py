"""The paper's routers: focal loss on searched labels, with optax and without the backbone."""

import dataclasses
import functools
import itertools
import math
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Bool, Float, Int

from drllm_jax.inference.buckets import padded
from drllm_jax.model.router import Linear, Policy, router_logits
from drllm_jax.routes import ACTIONS, EXECUTE
from drllm_jax.storage import Folder
from drllm_jax.train import checkpoints, losses
from drllm_jax.train.checkpoints import Fitted

MLP = tuple[Linear, ...]
CHECKPOINT_SECONDS = 60.0


@dataclasses.dataclass(frozen=True)
class Recipe:
    windows: int = 8
    hidden: int = 128
    depth: int = 2  # linear maps in a router
    embeddings_only: bool = False
    gamma: float = 2.0
    beta: float = 0.999
    learning_rate: float = 1e-3
    warmup_steps: int = 500
    weight_decay: float = 0.01
    batch_size: int = 16
    epochs: int = 25


class Batch(NamedTuple):
    windows: Float[np.ndarray, "layers batch windows width"]  # one layer only, if routers read the embeddings
    used: Bool[np.ndarray, "batch windows"]
    labels: Int[np.ndarray, "batch layers"]
    real: Bool[np.ndarray, " batch"]  # false in the rows that fill the last batch


class Labelled(NamedTuple):
    windows: np.ndarray
    lengths: np.ndarray
    labels: np.ndarray

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        filled = padded(rows, size)
        used = np.arange(self.windows.shape[2]) < self.lengths[filled, None]
        return Batch(np.asarray(self.windows[:, filled]), used, self.labels[filled], np.arange(size) < len(rows))


def initialise(recipe: Recipe, layers: int, width: int, seed: int) -> MLP:
    """Xavier-uniform weights and zero biases."""
    rng = np.random.default_rng(seed)
    sizes = [width, *[recipe.hidden] * (recipe.depth - 1), 3]
    return tuple(
        Linear(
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
    windows = jnp.broadcast_to(batch.windows, (len(mlp[0].bias), *batch.windows.shape[1:]))
    return jax.vmap(router_logits, in_axes=(0, 0, None), out_axes=1)(mlp, windows, jnp.asarray(batch.used))


@functools.partial(jax.jit, static_argnames=("recipe", "steps"), donate_argnames="state")
def train_step(
    state: tuple[MLP, optax.OptState], batch: Batch, weights: Float[Array, "3"], recipe: Recipe, steps: int
) -> tuple[tuple[MLP, optax.OptState], Float[Array, ""]]:
    def loss(mlp: MLP) -> Array:
        each = losses.focal_loss(predict(mlp, batch), jnp.asarray(batch.labels), weights=weights, gamma=recipe.gamma)
        return jnp.mean(each, where=batch.real)

    mlp, moments = state
    value, gradients = jax.value_and_grad(loss)(mlp)
    updates, moments = optimiser(recipe, steps).update(gradients, moments, mlp)
    return (optax.apply_updates(mlp, updates), moments), value


def fit(
    data: Labelled, train: np.ndarray, validation: np.ndarray, recipe: Recipe, *, seed: int, progress: Folder
) -> Fitted:
    """Trains on the rows `train`, from the last checkpoint in `progress` if there is one."""
    layers, size = data.labels.shape[1], recipe.batch_size
    steps = recipe.epochs * math.ceil(len(train) / size)
    weights = losses.class_weights(data.labels[train], recipe.beta)
    mlp = initialise(recipe, layers, data.windows.shape[-1], seed)
    state, history = _resume(progress, (mlp, optimiser(recipe, steps).init(mlp)))
    state = _spread(state, layers)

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
            _checkpoint(progress, state, history)
            saved_at = time.monotonic()

    policy = Policy(
        jax.device_get(state[0]),
        np.zeros((layers, 3), np.float32),
        max_edits=layers,
        windows=recipe.windows,
        embeddings_only=recipe.embeddings_only,
    )
    held_out = data.labels[validation]
    notes = {
        "labels": len(train),
        "validation_labels": len(validation),
        "class_counts": dict(zip(ACTIONS, np.bincount(data.labels[train].ravel(), minlength=3).tolist(), strict=True)),
        "f1": history[-1]["f1"],
        "always_execute_f1": losses.f1_scores(np.full_like(held_out, EXECUTE), held_out),
        "history": history,
    }
    return Fitted(policy, notes)


def _validate(mlp: MLP, data: Labelled, rows: np.ndarray, size: int) -> dict[str, float]:
    predicted = np.zeros_like(data.labels[rows])
    for start in range(0, len(rows), size):
        part = rows[start : start + size]
        predicted[start : start + size] = np.argmax(jax.device_get(predict(mlp, data.batch(part, size))), -1)[
            : len(part)
        ]
    return losses.f1_scores(predicted, data.labels[rows])


def _spread(state: Any, layers: int) -> Any:
    """Routers of different layers share nothing, so the layers are what devices divide."""
    devices = jax.local_devices()
    count = max(count for count in range(1, len(devices) + 1) if layers % count == 0)
    mesh = Mesh(devices[:count], ("layers",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.tree.map(
        lambda array: jax.device_put(array, NamedSharding(mesh, PartitionSpec(*["layers"][: array.ndim]))),
        state,
    )


def _saved_epochs(progress: Folder) -> list[int]:
    return sorted(int(name.removesuffix(".json")) for name in progress.names() if name.endswith(".json"))


def _resume(progress: Folder, fresh: Any) -> tuple[Any, list[dict[str, Any]]]:
    if not (epochs := _saved_epochs(progress)):
        return fresh, []
    arrays, notes = checkpoints.load(progress, str(epochs[-1]))
    leaves = [arrays[f"leaf{index}"] for index in range(len(arrays))]
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves), notes["history"]


def _checkpoint(progress: Folder, state: Any, history: list[dict[str, Any]]) -> None:
    arrays = {f"leaf{index}": leaf for index, leaf in enumerate(jax.tree.leaves(state))}
    checkpoints.save(progress, str(len(history)), arrays, {"history": history})
    for epoch in _saved_epochs(progress)[:-1]:
        checkpoints.remove(progress, str(epoch))
