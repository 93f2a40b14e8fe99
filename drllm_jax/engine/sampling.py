"""Choosing the next token."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from drllm_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0

    def __post_init__(self) -> None:
        if not (self.temperature >= 0 and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise InputError(f"sampling needs temperature >= 0, top_k >= 0 and 0 < top_p <= 1, not {self}")


GREEDY = Sampling()


def top_two(logits: Float[Array, "rows vocab"]) -> tuple[Int[Array, " rows"], Array, Array]:
    """The argmax, its logit and the runner-up's. A CPU finds a maximum far faster than its place, hence the blocks."""

    def search(x: Array) -> tuple[Array, Array]:
        best = x.argmax(-1)
        return best, x.max(-1, where=jnp.arange(x.shape[-1]) != best[:, None], initial=-jnp.inf)

    blocks = logits.reshape(len(logits), -1, math.gcd(logits.shape[-1], 128))
    block, outside = search(blocks.max(-1))
    within = jnp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
    place, inside = search(within)
    return block * blocks.shape[-1] + place, within.max(-1), jnp.maximum(outside, inside)


def sample(
    logits: Float[Array, "rows vocab"],
    streams: Int[Array, " rows"],
    positions: Int[Array, " rows"],
    sampling: Sampling,
) -> Int[Array, " rows"]:
    """A draw depends on the row's stream and position alone, never on its batch mates."""
    if sampling.temperature == 0:
        return top_two(logits)[0]
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = jnp.where(logits < jax.lax.top_k(logits, sampling.top_k)[0][:, -1:], -jnp.inf, logits)
    if sampling.top_p < 1:
        ordered = jnp.sort(logits, axis=-1, descending=True)
        probabilities = jax.nn.softmax(ordered)
        needed = jnp.cumsum(probabilities, axis=-1) - probabilities < sampling.top_p
        floor = jnp.min(ordered, axis=-1, where=needed, initial=jnp.inf, keepdims=True)
        logits = jnp.where(logits < floor, -jnp.inf, logits)
    keys = jax.vmap(lambda stream, position: jax.random.fold_in(jax.random.key(stream), position))(streams, positions)
    return jax.vmap(jax.random.categorical)(keys, logits)
