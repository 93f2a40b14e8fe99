"""Token sequences merged on their common prefixes, and attention over the resulting trees.

The sequences `a b c`, `a b d` and `e` become five nodes, which are numbered depth first:

    node   0  1  2  3  4
    token  a  b  c  d  e
    depth  0  1  2  2  0
    end    4  4  3  4  5     (one past the node's subtree)

So `j` is an ancestor of `i` exactly when `j <= i < end[j]`. It follows that a **run** of consecutive nodes attends
only to itself and to the ancestors of its first node: the run 2-3 needs 0 and 1, and no more. A **tile** is as many
runs as one call handles, so a forest of any size passes through a layer in calls of a few shapes.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from drllm_jax import buckets
from drllm_jax.model.attention import KV, Queries, Visibility
from drllm_jax.tasks.tokenizer import Tokens

RUN = 32
_LONGEST_RUN = 256
# A tile that is a single run gathers nothing, which is worth attending to this many more keys.
_GATHER_COST = 224


@dataclasses.dataclass(frozen=True)
class Forest:
    token: np.ndarray
    depth: np.ndarray
    end: np.ndarray
    paths: dict[Tokens, np.ndarray]  # each sequence's nodes

    @classmethod
    def of(cls, sequences: Iterable[Tokens]) -> Self:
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
        return cls(np.concatenate(tokens), np.concatenate(depths), end, paths)


class Tile(NamedTuple):
    """A layer's context for states of the shape [runs, run, width]. Nodes count from the tile's first."""

    positions: Any  # [runs, run]
    end: Any  # [runs, run]
    # For each run and depth, the ancestor of the run's first node, as an index into `past` followed by the tile.
    ancestors: Any  # [runs, reach]
    ancestor_end: Any  # [runs, reach], 0 where there is none
    past: KV | None = None  # [reach, kv_heads, head_dim]: the ancestors of the tile's first node

    def keys(self, new: KV) -> tuple[KV, Queries, Visibility, KV]:
        (runs, run), reach = self.positions.shape, self.ancestors.shape[1]
        index = jnp.arange(runs * run).reshape(runs, run)
        flat = KV(*(part.swapaxes(1, 2).reshape(runs * run, part.shape[1], -1) for part in new))
        queries, own = Queries(index, self.positions), Visibility(index, self.end, self.positions)
        if runs == 1 and self.past is None:
            return new, queries, own, flat

        def seen(old: Any, fresh: Any) -> Any:
            every = jnp.concatenate([old.astype(fresh.dtype), fresh])
            by_run = every[None] if runs == 1 else every[jnp.concatenate([self.ancestors, reach + index], axis=1)]
            return by_run.swapaxes(1, 2)

        past = self.past or jax.tree.map(lambda part: jnp.zeros((reach, *part.shape[1:]), part.dtype), flat)
        depths = jnp.broadcast_to(jnp.arange(reach), (runs, reach))
        above = Visibility(0 * depths, self.ancestor_end, depths)
        return jax.tree.map(seen, past, flat), queries, jax.tree.map(lambda *parts: jnp.hstack(parts), above, own), flat


class Piece(NamedTuple):
    nodes: slice
    tile: Tile
    past: np.ndarray  # [reach]: the nodes whose keys belong in `tile.past`; -1 where there is none


def pieces(depth: np.ndarray, end: np.ndarray, spans: Iterable[tuple[int, int]], base: int = 2) -> Iterator[Piece]:
    """One for each (start, size), both of which are multiples of RUN. A reach is rounded up to a power of `base`."""
    spans = list(spans)
    above = _ancestors_of_runs(depth, end, sum(spans[-1]) // RUN, base)

    def rounded(deepest: int) -> int:
        # Attention to padding begins to count in deep trees, and outweighs compiling more shapes.
        return buckets.fine_bucket(deepest) if deepest > 256 else buckets.bucket(deepest, RUN, base)

    for start, size in spans:
        nodes = slice(start, start + size)
        reach = rounded(depth[nodes][::RUN].max())
        # Deep trees use longer runs, since each run gathers all of its ancestors.
        run = np.gcd(min(max(buckets.bucket(reach) // 2, RUN), _LONGEST_RUN), size)
        if rounded(depth[start]) + size <= reach + run + _GATHER_COST:
            reach, run = rounded(depth[start]), size
        ancestors = above[start // RUN : (start + size) // RUN : run // RUN, :reach]
        tile = Tile(
            buckets.padded(depth[nodes], size).reshape(-1, run),
            buckets.padded((end[nodes] - start).astype(np.int32), size).reshape(-1, run),
            # An ancestor before the tile is one of its first node's, and so lies in `past` at its depth.
            np.where(ancestors >= start, reach + ancestors - start, np.arange(reach)).astype(np.int32),
            np.where(ancestors < 0, 0, end[ancestors] - start).astype(np.int32),
        )
        yield Piece(nodes, tile, ancestors[0])


def _ancestors_of_runs(depth: np.ndarray, end: np.ndarray, runs: int, base: int) -> np.ndarray:
    """[runs, depth]: the ancestors of every RUN-th node, or -1."""
    # A node is an ancestor of each run's start that lies strictly inside its subtree.
    first = np.arange(len(depth)) // RUN + 1
    count = np.maximum(-(-end // RUN) - first, 0)
    nodes = np.repeat(np.arange(len(depth)), count)
    covered = first[nodes] + np.arange(len(nodes)) - np.repeat(np.cumsum(count) - count, count)
    above = np.full((runs, buckets.bucket(int(depth.max()), RUN, base)), -1, np.int32)
    above[covered, depth[nodes]] = nodes
    return above
