"""Rotary position embeddings, with linear, Llama 3 and YaRN scaling."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from drllm_jax.errors import InputError
from drllm_jax.model import backend


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    @classmethod
    def from_settings(cls, given: dict[str, Any], head_dim: int, context: int) -> Self:
        """`given` is spelled like transformers 5's `rope_parameters`."""
        theta, head_dim = given["rope_theta"], int(head_dim * given.get("partial_rotary_factor", 1))
        original = given.get("original_max_position_embeddings", context)
        base = 1 / np.float32(theta) ** (np.arange(0, head_dim, 2, dtype=np.float32) / head_dim)
        amplitude = 1.0
        # `kept` is the share of each frequency that scaling leaves alone.
        kept: Any
        match kind := given.get("rope_type", given.get("type", "default")):
            case "default":
                factor, kept = 1.0, 1.0
            case "linear":
                factor, kept = given["factor"], 0.0
            case "llama3":
                factor, low, high = given["factor"], given["low_freq_factor"], given["high_freq_factor"]
                kept = np.clip((original * base / (2 * math.pi) - low) / (high - low), 0, 1)
            case "yarn":
                factor = given.get("factor") or context / original
                kept, amplitude = _yarn(given, factor, theta, head_dim, original)
            case _:
                raise InputError(f"the model's rope_type {kind!r} is not supported")
        return cls(tuple((base * kept + base / factor * (1 - kept)).tolist()), amplitude)

    def __call__(
        self, positions: Int[Array, "batch tokens"], *parts: Float[Array, "batch tokens _heads head_dim"]
    ) -> list[Float[Array, "batch tokens _heads head_dim"]]:
        angles = positions[:, :, None, None].astype(jnp.float32) * np.array(self.frequencies, np.float32)
        cos, sin = backend.unfused(lambda angles: [f(angles) * self.amplitude for f in (jnp.cos, jnp.sin)], angles)

        def turn(x: Array) -> Array:
            a, b, unturned = jnp.split(x, [len(self.frequencies), 2 * len(self.frequencies)], axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, unturned], axis=-1)

        return list(map(turn, parts))


def _yarn(given: dict[str, Any], factor: float, theta: float, head_dim: int, original: int) -> tuple[np.ndarray, float]:
    for name in ("mscale", "mscale_all_dim"):
        if given.get(name):
            raise InputError(f"the model's YaRN setting {name} is not supported")
    low, high = (
        head_dim * math.log(original / (turns * 2 * math.pi)) / (2 * math.log(theta))
        for turns in (given.get("beta_fast") or 32, given.get("beta_slow") or 1)
    )
    if given.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    kept = 1 - np.clip((np.arange(head_dim // 2) - low) / ((high - low) or 1e-3), 0, 1)
    return kept, given.get("attention_factor") or 1 + 0.1 * math.log(max(factor, 1))
