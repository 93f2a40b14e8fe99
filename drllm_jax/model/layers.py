"""The parts of a transformer layer. The residual stream and the norms are float32 whatever the weights' type."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import Mesh
from jaxtyping import Array, Float

from drllm_jax.model import backend
from drllm_jax.model.attention import KV, Context, attend
from drllm_jax.model.rope import Rope
from drllm_jax.model.sharding import constrain

States = Float[Array, "batch tokens width"]
# Training keeps the values of this name for its backward pass, and computes the cheap rest again.
PRODUCT = "product"


class Linear(nnx.Module):
    def __init__(self, weight: Float[Array, "out in"], bias: Float[Array, " out"] | None, dtype: np.dtype):
        """`dtype` is that of the product. The weight may be stored more narrowly."""
        self.weight, self.dtype = nnx.Param(weight), dtype
        self.bias = None if bias is None else nnx.Param(bias)

    def __call__(self, x: Float[Array, "... in"]) -> Float[Array, "... out"]:
        y = checkpoint_name(backend.linear(x, self.weight.get_value(), self.dtype), PRODUCT)
        return y if self.bias is None else y + self.bias.get_value()


class Projections(nnx.Module):
    """Several linear maps of one input, as one product. Each of the `shards` holds a slice of every map."""

    def __init__(self, linear: Linear, sizes: tuple[int, ...], shards: int):
        self.linear, self.sizes, self.shards = linear, sizes, shards

    def __call__(self, x: Float[Array, "... in"]) -> list[Array]:
        y = self.linear(x).reshape(*x.shape[:-1], self.shards, -1)
        ends = list(itertools.accumulate(size // self.shards for size in self.sizes))
        return [part.reshape(*x.shape[:-1], -1) for part in jnp.split(y, ends[:-1], axis=-1)]


class RMSNorm(nnx.Module):
    def __init__(self, weight: Float[Array, " width"], eps: float, offset: float):
        self.weight, self.eps, self.offset = nnx.Param(weight), eps, offset

    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        scale = self.weight.get_value() + self.offset
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * scale


class Attention(nnx.Module):
    # Whether a token's output follows from the keys and values before it, so that sequences can share them.
    shares_prefixes = True

    def __init__(
        self,
        qkv: Projections,
        out: Linear,
        *,
        head_dim: int,
        scale: float,
        rope: Rope | None,
        window: int,
        norms: tuple[RMSNorm, RMSNorm] | None,
        dtype: np.dtype,
        mesh: Mesh,
    ):
        """A token sees `window` tokens, itself included; 0 is all. `norms` act on each query and key."""
        self.qkv, self.out = qkv, out
        self.q_norm: RMSNorm | None = norms[0] if norms else None
        self.k_norm: RMSNorm | None = norms[1] if norms else None
        self.head_dim, self.scale, self.rope, self.window = head_dim, scale, rope, window
        self.dtype, self.mesh = dtype, mesh

    @jax.named_scope("attention")
    def __call__(self, x: States, context: Context) -> tuple[States, Any]:
        mixed, memory = self.mix(*self.qkv(x), context=context)
        return self.out(mixed), memory

    def mix(self, *qkv: Float[Array, "batch tokens heads*head_dim"], context: Context) -> tuple[Array, Any]:
        # Where devices cannot take whole KV heads, they take rows. Left to itself, XLA would gather the weights.
        by_rows = qkv[1].shape[-1] // self.head_dim % self.mesh.size != 0
        qkv = tuple(constrain("rows", part, self.mesh) if by_rows else part for part in qkv)
        q, k, v = (part.reshape(*part.shape[:2], -1, self.head_dim) for part in qkv)
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.rope:
            q, k = self.rope(context.positions, q, k)
        kv, queries, visibility, memory = context.keys(KV(*(part.astype(self.dtype).swapaxes(1, 2) for part in (k, v))))
        mixed = attend(q * self.scale, kv, queries, visibility, window=self.window, may_fuse=self.mesh.size == 1)
        mixed = mixed.reshape(*q.shape[:2], -1)
        return constrain("features", constrain("rows", mixed, self.mesh) if by_rows else mixed, self.mesh), memory


class MLP(nnx.Module):
    def __init__(self, gate_up: Projections, down: Linear, activation: Callable[[Array], Array]):
        self.gate_up, self.down, self.activation = gate_up, down, activation

    @jax.named_scope("mlp")
    def __call__(self, x: States) -> States:
        gate, up = self.gate_up(x)
        return self.down(self.activation(gate) * up)


class Layer(nnx.Module):
    def __init__(self, attention_norm: RMSNorm, attention: Any, mlp_norm: RMSNorm, mlp: Any, mesh: Mesh):
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp
        self.mesh = mesh

    def __call__(self, x: States, context: Context, gates: Float[Array, "*#batch 2 width"]) -> tuple[States, Any]:
        """One pass. It also returns its memory of these tokens, from which decoding goes on."""
        attended, memory = self.attention(self.attention_norm(x), context)
        x = constrain("residual", x + gates[..., :1, :] * attended, self.mesh)
        x = constrain("residual", x + gates[..., 1:, :] * self.mlp(self.mlp_norm(x)), self.mesh)
        return x, memory


class Vocabulary(nnx.Module):
    """The two ends of the model: tokens to states, and states to logits."""

    def __init__(self, table: Linear, scale: float, norm: RMSNorm, head: Linear | None, mesh: Mesh):
        """Without a `head`, the embedding table is the head."""
        self.table, self.scale, self.norm, self.head, self.mesh = table, scale, norm, head, mesh

    def embed(self, tokens: Array) -> Float[Array, "*tokens width"]:
        return constrain("residual", self.table.weight.get_value()[tokens].astype(jnp.float32) * self.scale, self.mesh)

    @jax.named_scope("logits")
    def logits(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        return constrain("features", (self.head or self.table)(self.norm(x)), self.mesh)
