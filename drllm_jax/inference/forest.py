"""Token sequences merged on their common prefixes, and attention over the resulting trees.

Nodes are numbered depth first, so `j` is an ancestor of `i` exactly when `j <= i < end[j]`. It follows that a
run of consecutive nodes attends only to itself and to the ancestors of its first node, which is what lets
a forest of any size pass through a layer in tiles of one shape.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from drllm_jax.inference import buckets
from drllm_jax.model.block import KV, Block, attend
from drllm_jax.model.sharding import constrain
from drllm_jax.tasks.prompts import Tokens

# Queries that share one gathered list of ancestors.
_RUN = 32


@dataclasses.dataclass(frozen=True)
class Forest:
    token: np.ndarray
    depth: np.ndarray  # a node's position in its sequences
    end: np.ndarray  # one past the last node of its subtree
    paths: dict[Tokens, np.ndarray]  # each sequence's nodes


def plant(sequences: Iterable[Tokens]) -> Forest:
    paths, tokens, depths = {}, [], []
    previous, path, size = np.zeros(0, np.int32), np.zeros(0, np.int32), 0
    for sequence in sorted(set(sequences)):
        current = np.array(sequence, np.int32)
        overlap = min(len(previous), len(current))
        shared = int(np.append(previous[:overlap] != current[:overlap], True).argmax())
        fresh = np.arange(len(current) - shared, dtype=np.int32)
        paths[sequence] = path = np.concatenate([path[:shared], size + fresh])
        tokens.append(current[shared:])
        depths.append(shared + fresh)
        previous, size = current, size + len(fresh)
    end = np.zeros(size, np.int32)
    for path in paths.values():
        end[path] = path[-1] + 1
    return Forest(np.concatenate(tokens), np.concatenate(depths), end, paths)


class Tile(NamedTuple):
    """Consecutive nodes. Indices count from the tile's first node."""

    depth: np.ndarray  # [size]
    end: np.ndarray  # [size]
    # Per run and depth, the first node's ancestor, as an index into [the tile's context, the tile].
    ancestors: np.ndarray  # [runs, reach]
    ancestor_end: np.ndarray  # [runs, reach], 0 where there is none


def cut(depth: np.ndarray, end: np.ndarray, largest: int) -> Iterator[tuple[slice, Tile, np.ndarray]]:
    """Each tile, and where its context (its first node's ancestors) lies in the previous [context, tile]."""
    total = len(depth)
    # A node is an ancestor of every run start that lies strictly inside its subtree.
    first, stop = np.arange(total) // _RUN + 1, -(-end // _RUN)
    spans = np.maximum(stop - first, 0)
    nodes = np.repeat(np.arange(total), spans)
    runs = first[nodes] + np.arange(len(nodes)) - np.repeat(np.cumsum(spans) - spans, spans)
    above = np.full(((total + largest) // _RUN, buckets.bucket(int(depth.max()), _RUN)), -1, np.int32)
    above[runs, depth[nodes]] = nodes

    def locate(nodes: np.ndarray, start: int, reach: int) -> np.ndarray:
        inside = nodes - start + reach
        return np.where(nodes >= start, inside, np.where(nodes < 0, 0, depth[nodes])).astype(np.int32)

    previous = (0, 0)
    for start, size in buckets.tiles(total, largest, _RUN):
        span = slice(start, start + size)
        deepest = int(depth[span][::_RUN].max())
        # Attention to padding begins to count in deep trees, and outweighs compiling more shapes.
        reach = (buckets.fine_bucket if deepest > 512 else buckets.bucket)(deepest, _RUN)
        # Deep trees use longer runs, since each run gathers all of its ancestors.
        step = min(max(reach // 2, _RUN), size, 256) // _RUN
        ancestors = above[start // _RUN : (start + size) // _RUN : step, :reach]
        tile = Tile(
            buckets.padded(depth[span], size),
            buckets.padded((end[span] - start).astype(np.int32), size),
            locate(ancestors, start, reach),
            np.where(ancestors < 0, 0, end[ancestors] - start).astype(np.int32),
        )
        yield span, tile, locate(ancestors[0], *previous)
        previous = (start, reach)


@jax.jit
def tile_pass(
    block: Block, x: Float[Array, "size width"], tile: Tile, context: KV
) -> tuple[Float[Array, "size width"], KV]:
    """One pass of a layer over a tile. Keys and values are [tokens, kv_heads, head_dim], in and out."""
    runs = len(tile.ancestors)
    index = jnp.arange(len(x)).reshape(runs, -1, 1)
    x = x.reshape(runs, -1, x.shape[-1])
    queries, own = block.project(x, jnp.reshape(tile.depth, (runs, -1)))
    flat = KV(*(part.swapaxes(1, 2).reshape(-1, *context.keys.shape[1:]) for part in own))
    past = jax.tree.map(lambda *parts: jnp.concatenate(parts)[tile.ancestors].swapaxes(1, 2), context, flat)
    past_mask = index < tile.ancestor_end[:, None]
    own_mask = (index.mT <= index) & (index < tile.end.reshape(runs, 1, -1))
    y = block.finish(x, attend(queries, past, past_mask, own, own_mask))
    flat = jax.tree.map(lambda part: constrain("residual", part, block.mesh), flat)
    return y.reshape(-1, y.shape[-1]), flat


@jax.jit
def next_context(context: KV, tile: KV, index: np.ndarray) -> KV:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[index], context, tile)
