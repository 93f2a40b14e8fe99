"""The decoding cache. Rows are padded on the left, so that all of them write at one column."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Int

from drllm_jax.model.block import KV
from drllm_jax.model.sharding import constrain

# One slot for each pass of a repeated layer, as in a model whose layer was physically doubled.
LayerCache = tuple[KV, KV]


class Cursor(NamedTuple):
    start: Int[Array, " rows"]  # each row's first column
    column: Int[Array, ""]  # the next to be written


def write(cache: LayerCache, new: LayerCache, column: Int[Array, ""], mesh: Mesh) -> LayerCache:
    """The caller keeps `column` within the capacity: `dynamic_update_slice` would clamp it."""

    def update(old: Array, part: Array) -> Array:
        return constrain("cache", jax.lax.dynamic_update_slice_in_dim(old, part, column, axis=2), mesh)

    return jax.tree.map(update, cache, new)


@functools.partial(jax.jit, static_argnames=("capacity", "mesh"))
def resize(cache: LayerCache, rows: Int[Array, " kept"], capacity: int, mesh: Mesh) -> LayerCache:
    """Keeps only `rows`, and grows to `capacity` columns."""

    def one(part: Array) -> Array:
        grown = jnp.pad(part[rows], ((0, 0), (0, 0), (0, capacity - part.shape[2]), (0, 0)))
        return constrain("cache", grown, mesh)

    return jax.tree.map(one, cache)
