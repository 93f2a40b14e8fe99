"""MindSkip (He et al. 2024, Router-Tuning): in the later layers, a router decides whether a prompt gets attention."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from drllm_jax.methods.backprop import Adapter, Params, Passed
from drllm_jax.model.layers import Layer, States
from drllm_jax.model.memory import active_parameters


@dataclasses.dataclass(frozen=True)
class MindSkip(Adapter):
    share: float  # of the model's work, to aim for
    rate: float = 1e-3
    pressure: float = 0.1
    shares_prefixes = False  # a token's state depends on its whole prompt

    def initial(self, layer: Layer, index: int, depth: int, rng: np.random.Generator) -> Params:
        is_routed = min(depth // 2, depth - 2) <= index < max(depth - 1, 1)
        return {"router": np.zeros(layer.mlp_norm.weight.shape, np.float32)} if is_routed else {}

    def __call__(self, layer: Layer, own: Params, x: States, context: Any) -> Passed:
        if not own:
            return Passed(*layer(x, context, jnp.ones((2, 1))))
        if context.past is None:
            mean = jnp.sum(layer.attention_norm(x), axis=1, where=context.prompt[..., None])
            score = jax.nn.sigmoid(mean @ own["router"] / jnp.maximum(context.prompt.sum(1), 1))
            runs, past = (score >= 0.5) + score - jax.lax.stop_gradient(score), None
        else:
            past, runs = context.past
        gates = jnp.stack([runs, jnp.ones_like(runs)], axis=1)[..., None]
        y, memory = layer(x, context._replace(past=past), gates)
        saved = active_parameters(layer.attention) / active_parameters(layer)
        return Passed(y, (memory, runs), runs[:, None], 1 - saved * (1 - runs[:, None]))

    def penalty(self, usage: Array, work: Array, real: Array) -> Array:  # type: ignore[override]
        """The paper's hinge on the share that runs, with the capacity at which the work meets `share`."""
        return (
            self.pressure * jnp.mean(usage, axis=(1, 2), where=real).sum() * (jnp.mean(work, where=real) > self.share)
        )
