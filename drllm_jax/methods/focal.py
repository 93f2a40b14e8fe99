"""The paper's objective, and how well routers reproduce their labels."""

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from drllm_jax.routes import ACTIONS


def class_weights(labels: Int[np.ndarray, "examples layers"], beta: float) -> Float[np.ndarray, "3"]:
    """Inverse effective numbers, over their mean. A class without labels gets 0 and leaves the mean alone."""
    counts = np.bincount(labels.ravel(), minlength=3)
    weights = np.where(counts > 0, (1 - beta) / (1 - beta ** np.maximum(counts, 1)), 0)
    return (weights / weights[counts > 0].mean()).astype(np.float32)


def focal_loss(
    logits: Float[Array, "batch layers 3"],
    labels: Int[Array, "batch layers"],
    *,
    weights: Float[Array, "3"],
    gamma: float,
) -> Float[Array, " batch"]:
    """Class-balanced focal loss, averaged over layers. With `gamma` 0 it is weighted cross-entropy."""
    surprise = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    # The floor keeps the gradient finite for gamma below 1, where a label is predicted with certainty.
    miss = jnp.maximum(-jnp.expm1(-surprise), 1e-12)
    return jnp.mean(weights[labels] * miss**gamma * surprise, axis=-1)


def f1_scores(predicted: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    scores = {}
    for count, action in enumerate(ACTIONS):
        said, true = predicted == count, labels == count
        scores[action] = float(2 * np.sum(said & true) / max(said.sum() + true.sum(), 1))
    return scores | {"macro": sum(scores.values()) / len(scores)}
