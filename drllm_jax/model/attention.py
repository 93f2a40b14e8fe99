"""Softmax attention, and the `Context` that tells a layer which tokens each of its tokens may see."""

import functools
import warnings
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from drllm_jax.errors import first_line
from drllm_jax.model import backend

# Finite, so that a filler row with nothing to attend to gives no NaN.
_MASKED = -1e30
NEVER = np.int32(2**30)


class KV(NamedTuple):
    keys: Float[Array, "batch kv_heads tokens head_dim"]
    values: Float[Array, "batch kv_heads tokens head_dim"]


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

    def keys(self, new: KV) -> tuple[KV, Queries, Visibility, KV]:
        batch, heads, tokens, _ = new.keys.shape
        if self.past is None:
            index = jnp.broadcast_to(jnp.arange(tokens), (batch, tokens))
            return new, Queries(index, self.positions), Visibility(index, self.real * NEVER, self.positions), new
        # A token lies at its position. What a rejected draft left behind is overwritten before it is seen.
        at = (np.arange(batch)[:, None, None], np.arange(heads)[:, None], self.positions[:, None])
        cache = jax.tree.map(lambda old, part: old.at[at].set(part.astype(old.dtype), mode="drop"), self.past, new)
        columns = jnp.broadcast_to(jnp.arange(cache.keys.shape[2]), (batch, cache.keys.shape[2]))
        return cache, Queries(self.positions, self.positions), Visibility(columns, columns + NEVER, columns), cache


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
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = backend.einsum("bkgts,bksh->bkgth", weights, kv.values, kv.values.dtype) / weights.sum(-1, keepdims=True)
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
