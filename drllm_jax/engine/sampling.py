"""Choosing the next token."""

import dataclasses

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


def sample(
    logits: Float[Array, "rows vocab"],
    streams: Int[Array, " rows"],
    positions: Int[Array, " rows"],
    sampling: Sampling,
) -> Int[Array, " rows"]:
    """A draw depends on the row's stream and position alone, never on its batch mates."""
    if sampling.temperature == 0:
        return jnp.argmax(logits, axis=-1)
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
