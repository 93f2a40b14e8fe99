"""What a policy may see of a prompt."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

# How many of a prompt's last tokens are compared with a template's.
ENDING = 16


class Pooled(NamedTuple):
    windows: Float[Array, "rows windows width"]  # the paper's pooling
    used: Bool[Array, "rows windows"]  # a prompt of T tokens fills min(windows, T)
    # The last token beside the mean of all but the first, whose huge activations would drown the rest.
    # Windows drop up to seven final tokens, which can be the whole question.
    summary: Float[Array, "rows 2*width"]
    ending: Int[Array, "rows ENDING"]  # the last tokens, last first; -1 where the prompt is shorter

    @property
    def mean(self) -> Float[Array, "rows width"]:
        return self.summary[:, self.summary.shape[1] // 2 :]


@functools.partial(jax.jit, static_argnames="windows")
def pool(
    states: Float[Array, "rows tokens width"],
    tokens: Int[Array, "rows tokens"],
    positions: Int[Array, "rows tokens"],
    prompt: Bool[Array, "rows tokens"],
    windows: int,
) -> Pooled:
    """Pools the tokens that `prompt` marks, which have the `positions` 0, 1, 2 and so on."""
    position, window = positions[:, None], jnp.arange(windows)[:, None]
    length = jnp.maximum(prompt.sum(1), 1)[:, None, None]
    used = window < length
    members = [
        used & (position // (length // jnp.minimum(windows, length)) == window),
        position == length - 1,
        position >= jnp.minimum(length - 1, 1),
    ]
    weights = (jnp.concatenate(members, axis=1) & prompt[:, None]).astype(jnp.float32)
    weights /= jnp.maximum(weights.sum(-1, keepdims=True), 1)
    means = jnp.einsum("rwt,rtd->rwd", weights, states, precision="highest")
    is_last = prompt[:, None] & (position == length - 1 - jnp.arange(ENDING)[:, None])
    ending = jnp.where(is_last, tokens[:, None], -1).max(-1)
    return Pooled(means[:, :windows], used[..., 0], means[:, windows:].reshape(len(states), -1), ending)
