"""Softmax attention, and the `Context` that tells a layer which tokens each of its tokens may see."""

import functools
import warnings
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from drllm_jax.errors import first_line
from drllm_jax.model import backend
from drllm_jax.model.sharding import constrain

# Finite, so that a filler row with nothing to attend to gives no NaN.
_MASKED = -1e30
NEVER = np.int32(2**30)


class KV(NamedTuple):
    keys: Float[Array, "batch kv_heads tokens head_dim"]
    values: Float[Array, "batch kv_heads tokens head_dim"]


class Cache(NamedTuple):
    """Keys and values with room for more. The keys lie transposed, which halves their product's time on a CPU."""

    keys: Float[Array, "batch kv_heads head_dim capacity"]
    values: Float[Array, "batch kv_heads capacity head_dim"]

    @classmethod
    def of(cls, kv: KV) -> "Cache":
        keys, values = (part.astype(backend.cache_dtype(part.dtype)) for part in kv)
        return cls(keys.swapaxes(2, 3), values)

    @property
    def kv(self) -> KV:
        return KV(self.keys.swapaxes(2, 3), self.values)

    def on(self, mesh: Mesh) -> "Cache":
        return Cache(constrain("cached_keys", self.keys, mesh), constrain("cached_values", self.values, mesh))

    def written(self, new: KV, positions: Int[Array, "batch tokens"]) -> "Cache":
        """A token lies at its position. What a rejected draft left behind is overwritten before it is seen."""
        batch, heads = self.keys.shape[:2]
        row, head, position = jnp.broadcast_arrays(*np.ogrid[:batch, :heads, :1][:2], positions[:, None])

        # With `.at[]`, which leaves an axis unindexed, XLA would transpose all of the keys and back.
        def write(old: Array, part: Array, axis: int, *at: Array) -> Array:
            axes = jax.lax.ScatterDimensionNumbers((3,), (0, 1, axis), (0, 1, 2, 3))
            return jax.lax.scatter(old, jnp.stack([row, head, *at], -1), part.astype(old.dtype), axes, mode="drop")

        start = jnp.zeros_like(position)
        return Cache(write(self.keys, new.keys, 3, start, position), write(self.values, new.values, 2, position, start))


class Queries(NamedTuple):
    place: Int[Array, "batch tokens"]
    position: Int[Array, "batch tokens"]


class Visibility(NamedTuple):
    """A key is seen by the queries with `first <= place < end`. That describes rows, caches and trees alike."""

    first: Int[Array, "batch keys"]
    end: Int[Array, "batch keys"]
    position: Int[Array, "batch keys"]

    def mask(self, queries: Queries, window: int) -> Bool[Array, "batch tokens keys"]:
        place, position = queries.place[:, :, None], queries.position[:, :, None]
        seen = (self.first[:, None] <= place) & (place < self.end[:, None])
        return seen & (position - self.position[:, None] < window) if window else seen


class Context(Protocol):
    @property
    def positions(self) -> Int[Array, "batch tokens"]: ...

    def keys(self, new: KV) -> tuple[KV, Queries, Visibility, Any]:
        """Given the tokens' own keys: all that they attend to, who sees what, and what to remember."""


class Rows(NamedTuple):
    """One sequence in each row, which `past`, a layer's memory of earlier tokens, may have begun."""

    positions: Int[Array, "batch tokens"]
    real: Bool[Array, "batch tokens"]  # false for padding
    prompt: Bool[Array, "batch tokens"]  # all that a routing decision may see
    past: Any = None

    def keys(self, new: KV) -> tuple[KV, Queries, Visibility, KV | Cache]:
        batch, tokens = self.positions.shape
        if self.past is None:
            index = jnp.broadcast_to(jnp.arange(tokens), (batch, tokens))
            return new, Queries(index, self.positions), Visibility(index, self.real * NEVER, self.positions), new
        cache = self.past.written(new, self.positions)
        columns = jnp.broadcast_to(jnp.arange(cache.values.shape[2]), (batch, cache.values.shape[2]))
        return cache.kv, Queries(self.positions, self.positions), Visibility(columns, columns + NEVER, columns), cache


def attend(
    q: Float[Array, "batch tokens heads head_dim"],
    kv: KV,
    queries: Queries,
    visibility: Visibility,
    *,
    window: int,
    may_fuse: bool,
) -> Float[Array, "batch tokens heads head_dim"]:
    """Grouped-query attention on scaled queries. Its memory is linear in the keys, as queries go in blocks."""
    batch, tokens, heads, head_dim = q.shape
    keys = kv.keys.shape[2]
    fused = may_fuse and kv.keys.dtype == jnp.bfloat16 and tokens % 32 == keys % 32 == 0 and _can_fuse(head_dim)
    limit = backend.current().scores * (heads if fused else 1)  # the fused kernel stores a mask, and no scores
    block = max(limit // (batch * heads * keys) // 32 * 32, 32)

    def mix(q: Array, queries: Queries) -> Array:
        return (_fused if fused else _plain)(q, kv, visibility.mask(queries, window))

    if block >= tokens:
        return mix(q, queries)
    count = -(-tokens // block)
    block = -(-tokens // (32 * count)) * 32

    def in_blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, count * block - tokens), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, count, block, *x.shape[2:]).swapaxes(0, 1)

    mixed = jax.lax.map(jax.checkpoint(lambda part: mix(*part)), jax.tree.map(in_blocks, (q, queries)))
    return mixed.swapaxes(0, 1).reshape(batch, -1, heads, head_dim)[:, :tokens]


def _plain(q: Float[Array, "batch tokens heads head_dim"], kv: KV, mask: Bool[Array, "batch tokens keys"]) -> Array:
    batch, tokens, _, head_dim = q.shape
    grouped = q.reshape(batch, tokens, kv.keys.shape[1], -1, head_dim).transpose(0, 2, 3, 1, 4)
    scores = backend.einsum("bkgth,bksh->bkgts", grouped, kv.keys, kv.keys.dtype)
    scores = jnp.where(mask[:, None, None], scores, _MASKED)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True))).astype(kv.values.dtype)
    mixed = backend.einsum("bkgts,bksh->bkgth", weights, kv.values, kv.values.dtype)
    mixed /= weights.sum(-1, keepdims=True, dtype=jnp.float32)
    return mixed.transpose(0, 3, 1, 2, 4).reshape(q.shape)


def _fused(q: Array, kv: KV, mask: Bool[Array, "batch tokens keys"]) -> Array:
    mask |= ~mask.any(-1, keepdims=True)  # a filler row must see something
    keys, values = (part.swapaxes(1, 2) for part in kv)
    return jax.nn.dot_product_attention(
        q.astype(keys.dtype), keys, values, mask=mask[:, None], scale=1.0, implementation="cudnn"
    ).astype(jnp.float32)


def _can_fuse(head_dim: int) -> bool:
    return backend.current().has_cudnn and _cudnn_agrees(head_dim)


@functools.cache
def _cudnn_agrees(head_dim: int) -> bool:
    """What cuDNN supports depends on its version and on the GPU, so a small case is tried, with its gradient."""
    rng = np.random.default_rng(0)
    q = rng.normal(size=(2, 32, 4, head_dim)).astype(np.float32) / head_dim**0.5
    kv, mask = KV(*rng.normal(size=(2, 2, 2, 64, head_dim)).astype(jnp.bfloat16)), rng.random((2, 32, 64)) < 0.5

    def gradient(kernel: Any) -> Array:
        return jax.jit(jax.grad(lambda q: jnp.sum(kernel(q, kv, jnp.asarray(mask)) ** 2)))(q)

    try:
        with jax.core.eval_context():
            found, expected = np.asarray(gradient(_fused)), np.asarray(gradient(_plain))
        np.testing.assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())
    except Exception as error:
        warnings.warn(f"attention runs without cuDNN: {first_line(error)}", stacklevel=2)
        return False
    return True
