"""FlexiDepth (Luo et al. 2025): in the later layers, a router sends each token through the layer or a small adapter."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from drllm_jax.methods.backprop import Adapter, Params, Passed
from drllm_jax.model.attention import KV, Context
from drllm_jax.model.layers import Layer, States
from drllm_jax.model.memory import active_parameters

_NARROWING = 16


@dataclasses.dataclass(frozen=True)
class FlexiDepth(Adapter):
    share: float  # of the model's work, to aim for
    rate: float = 3e-3
    pressure: float = 3e-4

    def initial(self, layer: Layer, index: int, depth: int, rng: np.random.Generator) -> Params:
        if index < depth // 2:
            return {}
        (width,) = layer.mlp_norm.weight.shape
        neck, inner = (max(size // _NARROWING, 1) for size in (width, active_parameters(layer.mlp) // (3 * width)))

        def matrix(into: int, out: int, scale: float = 1.0) -> np.ndarray:
            return scale * rng.uniform(-1, 1, (into, out)).astype(np.float32) / into**0.5

        # Training is short here, so it starts near the stock layer: the gate is open, and the adapter silent.
        router = [matrix(width, neck), matrix(neck, width), matrix(width, 1, 0), np.full(1, 2, np.float32)]
        return {"router": router, "adapter": [matrix(width, inner), matrix(width, inner), matrix(inner, width, 0)]}

    def __call__(self, layer: Layer, own: Params, x: States, context: Context) -> Passed:
        if not own:
            return Passed(*layer(x, context, jnp.ones((2, 1))))
        (narrow, widen, head, bias), (gate, up, down) = own["router"], own["adapter"]
        normed = layer.attention_norm(x)
        neck = normed @ narrow
        g = jax.nn.sigmoid(
            jnp.tanh(neck * jax.lax.rsqrt(jnp.mean(neck**2, -1, keepdims=True) + 1e-6)) @ widen @ head + bias
        )
        attended, memory = layer.attention(normed, context)
        runs = g > 0.5
        x = x + runs * attended
        normed = layer.mlp_norm(x)
        x = x + jnp.where(runs, g * layer.mlp(normed), (1 - g) * ((jax.nn.silu(normed @ gate) * (normed @ up)) @ down))
        # Keys and values are computed for a skipped token too.
        always = 2 * x.shape[-1] * memory.keys.shape[1] * memory.keys.shape[-1] if isinstance(memory, KV) else 0
        whole, skipped = active_parameters(layer), always + active_parameters(own["adapter"])
        work = (jnp.where(runs[..., 0], whole, skipped) + active_parameters(own["router"])) / whole
        return Passed(x, memory, g[..., 0], work)

    def penalty(self, usage: Array, work: Array, real: Array) -> Array:  # type: ignore[override]
        """The paper's squared sum of gates. It acts while the work is above `share`, so that it aims there."""
        is_over = (jnp.mean(work, where=real) > self.share) & (self.share < 1)  # the routers alone exceed 1
        return self.pressure * jnp.mean(usage.sum(0) ** 2, where=real) * is_over
