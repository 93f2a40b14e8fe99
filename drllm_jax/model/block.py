"""One transformer layer. The residual stream and the norms are float32 whatever the weights' type."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from drllm_jax.model.backend import attends_head_by_head, einsum, linear
from drllm_jax.model.sharding import constrain
from drllm_jax.model.spec import Spec

# Finite, so that a filler row with nothing to attend to gives no NaN.
_MASKED = -1e30


class KV(NamedTuple):
    keys: Float[Array, "batch kv_heads tokens head_dim"]
    values: Float[Array, "batch kv_heads tokens head_dim"]


def rms_norm(x: Float[Array, "... width"], scale: Float[Array, " width"], eps: float) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * scale.astype(jnp.float32)


def attend(
    queries: Float[Array, "batch tokens heads head_dim"],
    past: KV,
    past_mask: Bool[Array, "batch #tokens past"],
    own: KV,
    own_mask: Bool[Array, "#batch tokens tokens"],
) -> Float[Array, "batch tokens heads*head_dim"]:
    """Grouped-query attention over earlier tokens and the queries' own, with no copy of the cache."""
    batch, tokens, _, head_dim = queries.shape
    q = queries.reshape(batch, tokens, own.keys.shape[1], -1, head_dim) * head_dim**-0.5
    q = q.transpose(0, 2, 3, 1, 4)
    parts = (q, past, past_mask[:, None, None], own, own_mask[:, None, None])
    if attends_head_by_head(scores=q.shape[2] * tokens * past.keys.shape[2]):

        def one(index: Array) -> Array:
            row, head = jnp.divmod(index, q.shape[1])
            # A mask has one head, and may have one row.
            return _mix(*jax.tree.map(lambda part: part[row % part.shape[0], head % part.shape[1]], parts))

        mixed = jax.lax.map(one, jnp.arange(batch * q.shape[1])).reshape(q.shape)
    else:
        mixed = _mix(*parts)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(batch, tokens, -1)


def _mix(
    q: Float[Array, "... group tokens head_dim"], past: KV, past_mask: Array, own: KV, own_mask: Array
) -> Float[Array, "... group tokens head_dim"]:
    old, new = (
        jnp.where(mask, einsum("...gth,...sh->...gts", q, kv.keys), _MASKED)
        for kv, mask in ((past, past_mask), (own, own_mask))
    )
    peak = jnp.maximum(old.max(-1, keepdims=True), new.max(-1, keepdims=True))
    old, new = jnp.exp(old - peak), jnp.exp(new - peak)
    mixed = einsum("...gts,...sh->...gth", old, past.values) + einsum("...gts,...sh->...gth", new, own.values)
    return mixed / (old.sum(-1, keepdims=True) + new.sum(-1, keepdims=True))


class Block(nnx.Module):
    """A pass is `project`, `attend`, `finish`. Prefill and decoding differ only in what they attend to."""

    def __init__(self, spec: Spec, mesh: Mesh, weights: dict[str, Array]):
        self.spec, self.mesh = spec, mesh
        self.weights = nnx.Param(weights)

    @jax.named_scope("project")
    def project(
        self, x: Float[Array, "batch tokens width"], positions: Int[Array, "batch tokens"]
    ) -> tuple[Float[Array, "batch tokens heads head_dim"], KV]:
        x = self._norm("attention_norm", x)
        q, k, v = (self._linear(name, x).reshape(*x.shape[:2], -1, self.spec.head_dim) for name in "qkv")
        if self.spec.qk_norm:
            q, k = self._norm("q_norm", q), self._norm("k_norm", k)
        q, k = self.spec.rope(q, positions), self.spec.rope(k, positions)
        return q, KV(*(part.astype(self.weights["k"].dtype).swapaxes(1, 2) for part in (k, v)))

    @jax.named_scope("finish")
    def finish(
        self, x: Float[Array, "batch tokens width"], attended: Float[Array, "batch tokens inner"]
    ) -> Float[Array, "batch tokens width"]:
        x = constrain("residual", x + self._linear("o", attended), self.mesh)
        normed = self._norm("mlp_norm", x)
        inner = jax.nn.silu(self._linear("gate", normed)) * self._linear("up", normed)
        return constrain("residual", x + self._linear("down", constrain("mlp", inner, self.mesh)), self.mesh)

    def _linear(self, name: str, x: Array) -> Array:
        weights = self.weights.get_value()
        y = linear(x, weights[name])
        return y + weights[f"{name}_bias"] if f"{name}_bias" in weights else y

    def _norm(self, name: str, x: Array) -> Array:
        return rms_norm(x, self.weights[name], self.spec.norm_eps)
