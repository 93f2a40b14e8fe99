"""Prefill for many (prompt, route) pairs at once, with nothing computed twice.

A token's state depends only on the tokens before it and on the layers run so far. Requests that agree on
both share that state: a template's opening, a prompt under its four choices, two routes up to the layer
where they part. The host tracks which states are distinct, and the device runs each layer over those alone.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from drllm_jax.inference import buckets, forest
from drllm_jax.model import backend, memory, router
from drllm_jax.model.block import KV
from drllm_jax.model.cache import LayerCache
from drllm_jax.model.decoder import Decoder
from drllm_jax.model.router import Policy, Pooled
from drllm_jax.model.sharding import constrain, sharding
from drllm_jax.routes import EXECUTE, REPEAT, Route
from drllm_jax.tasks.prompts import Tokens


class Request(NamedTuple):
    prompt: Tokens
    route: Route | Policy  # given, or decided on the way from the prompt alone
    continuations: tuple[Tokens, ...] = ()

    @property
    def sequences(self) -> list[Tokens]:
        # A continuation's last token is predicted, and never fed in.
        return [self.prompt + tokens[:-1] for tokens in self.continuations] or [self.prompt]

    @property
    def size(self) -> int:
        return len(self.prompt) + sum(map(len, self.continuations))


class Wave:
    """Call `advance` once for each layer. An entry is one token of one request; a slot holds one state."""

    def __init__(self, decoder: Decoder, requests: Sequence[Request]):
        self.decoder, self.requests, self.layer = decoder, requests, 0
        self._forest = trees = forest.plant(s for request in requests for s in request.sequences)
        # Sorted node numbers list a request's prompt first, in order.
        merged = functools.cache(lambda *keys: np.unique(np.concatenate([trees.paths[key] for key in keys])))
        nodes = [merged(*request.sequences) for request in requests]
        sizes = np.array([len(part) for part in nodes])
        self._first, self._node = np.cumsum(sizes) - sizes, np.concatenate(nodes)
        self._owner = np.repeat(np.arange(len(requests)), sizes)
        self.lengths = np.array([len(request.prompt) for request in requests], np.int32)
        # Requests with one history have run the same layers so far.
        self._history = np.zeros(len(requests), np.int64)
        self._slot = self._node.copy()
        self._capacity = buckets.bucket(2 * len(self._node), 1024)
        self._states = self._zeros((self._capacity, decoder.spec.width), np.float32)
        for start, size in buckets.tiles(len(trees.token), backend.current().tile):
            tokens = buckets.padded(trees.token[start : start + size], size)
            slots = np.arange(start, start + size, dtype=np.int32)
            self._states = _put(self._states, slots, decoder.vocabulary.embed(tokens))
        self._embedded = self._states.copy() if _reads_embeddings(requests) else None

        self._counts = np.full((len(requests), decoder.spec.num_layers), EXECUTE, np.int32)
        self._undecided: dict[Policy, Any] = {}
        for row, request in enumerate(requests):
            if isinstance(request.route, Policy):
                self._undecided.setdefault(request.route, []).append(row)
            else:
                self._counts[row] = request.route
        self._undecided = {policy: rows for policy, rows in self._undecided.items() if policy.max_edits}
        self._decided = -1

    @property
    def routes(self) -> list[Route]:
        return [tuple(route) for route in self._counts.tolist()]

    def run(self) -> None:
        while self.layer < self.decoder.spec.num_layers:
            self.advance()

    def advance(self) -> None:
        """Runs the next layer."""
        for active in self._passes():
            self._run_pass(active, keep=False)

    def advance_into_cache(self, columns: np.ndarray) -> LayerCache:
        """Runs the next layer, and returns its cache. `columns` gives the entry for each cache position."""
        kept = []
        for active in self._passes():
            by_slot = self._run_pass(active, keep=True)
            kept.append(_to_cache(by_slot, self._slot[columns], self.decoder.mesh))
        return kept[0], kept[1]

    def _passes(self) -> Iterator[np.ndarray]:
        """The requests that take the next layer's first pass, and those that take its second."""
        self.decide()
        for count in (EXECUTE, REPEAT):
            yield self._counts[:, self.layer] >= count
        self.layer += 1

    def prompt_entries(self, rows: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The entries at `positions` [rows, n] of the prompts. Positions past either end are clipped."""
        return self._first[rows, None] + np.clip(positions, 0, self.lengths[rows, None] - 1)

    def predicting_entries(self, row: int) -> list[np.ndarray]:
        """For each continuation, the entries whose logits predict its tokens."""
        request, first = self.requests[row], self._first[row]
        own = self._node[first : self._first[row + 1] if row + 1 < len(self.requests) else None]
        paths = (self._forest.paths[sequence] for sequence in request.sequences)
        return [
            first + own.searchsorted(path[len(request.prompt) - 1 :][: len(tokens)])
            for tokens, path in zip(request.continuations, paths, strict=False)
        ]

    def slots(self, entries: np.ndarray) -> np.ndarray:
        return self._slot[entries]

    def states(self, slots: np.ndarray) -> Float[Array, "*slots width"]:
        return _take(self._states, slots.astype(np.int32))

    def prompt_batches(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """`rows` in batches of static shape: those rows, and their padded prompt entries and lengths."""
        tokens = buckets.bucket(int(self.lengths[rows].max()), 32)
        largest = max(8 * backend.current().tile // tokens, 1)
        for start, size in buckets.tiles(len(rows), largest, smallest=max(largest // 16, 1)):
            batch = rows[start : start + size]
            filled = buckets.padded(batch, size, batch[0])
            yield batch, self.prompt_entries(filled, np.arange(tokens)), self.lengths[filled]

    def pool(self, entries: np.ndarray, lengths: np.ndarray, windows: int) -> Pooled:
        return _pool(self.states(self._slot[entries]), lengths, windows)

    def decide(self) -> bool:
        """Lets the routers choose the next layer's counts, and says whether any later layer's are still open."""
        if self._decided < self.layer:
            self._decided = self.layer
            for policy, rows in self._undecided.items():
                if len(rows) and policy.must_look(self.layer):
                    self._undecided[policy] = self._apply(policy, np.array(rows))
        later = range(self.layer + 1, self.decoder.spec.num_layers)
        return any(len(rows) and any(map(policy.can_edit, later)) for policy, rows in self._undecided.items())

    def _apply(self, policy: Policy, rows: np.ndarray) -> np.ndarray:
        """Sets the counts of `rows` at this layer, and returns those that may get further edits."""
        routers, pending, inside = policy.at(self.layer), [], []
        for batch, entries, lengths in self.prompt_batches(rows):
            pooled = routed_on = self.pool(entries, lengths, policy.windows)
            if policy.embeddings_only and self._embedded is not None:
                routed_on = _pool(_take(self._embedded, self._node[entries]), lengths, policy.windows)
            edits = buckets.padded(self._edits(batch), len(lengths))
            pending.append((batch, router.decide(routers, pooled, routed_on, edits)))
        for batch, (counts, outside) in jax.device_get(pending):
            self._counts[batch, self.layer] = counts[: len(batch)]
            inside.append(batch[~outside[: len(batch)] & (self._edits(batch) < policy.max_edits)])
        return np.concatenate(inside)

    def _edits(self, rows: np.ndarray) -> np.ndarray:
        return (self._counts[rows] != EXECUTE).sum(1, dtype=np.int32)

    def _run_pass(self, active: np.ndarray, *, keep: bool) -> KV:
        """Passes the distinct states of the `active` requests through the layer, into free slots."""
        trees = self._forest
        by_slot = self._empty_kv(self._capacity) if keep else self._no_context
        entries = np.flatnonzero(active[self._owner])
        if not len(entries):
            return by_slot
        # Sorted by history and then by node, the distinct states again form a depth-first forest.
        stride = len(trees.token) + 1
        keys = self._history[self._owner[entries]] * stride + self._node[entries]
        keys, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        nodes, sources = keys % stride, self._slot[entries[first]]
        end = keys.searchsorted(keys - nodes + trees.end[nodes])
        taken = np.zeros(self._capacity, bool)
        taken[self._slot] = True
        targets = np.flatnonzero(~taken)[: len(keys)].astype(np.int32)

        block, context, written = self.decoder.blocks[self.layer], self._no_context, self._no_context
        for span, tile, carried in forest.cut(trees.depth[nodes], end, backend.current().tile):
            size = len(tile.depth)
            context = forest.next_context(context, written, carried)
            y, written = forest.tile_pass(block, self.states(buckets.padded(sources[span], size)), tile, context)
            slots = buckets.padded(targets[span], size, self._capacity)
            self._states = _put(self._states, slots, y)
            if keep:
                by_slot = _put(by_slot, slots, written)
        self._slot[entries] = targets[inverse]
        self._history = np.unique(self._history * 2 + active, return_inverse=True)[1]
        return by_slot

    @functools.cached_property
    def _no_context(self) -> KV:
        return self._empty_kv(32)

    def _empty_kv(self, tokens: int) -> KV:
        shape = (tokens, self.decoder.spec.kv_heads, self.decoder.spec.head_dim)
        return KV(self._zeros(shape, self.decoder.dtype), self._zeros(shape, self.decoder.dtype))

    def _zeros(self, shape: tuple[int, ...], dtype: Any) -> Array:
        return jnp.zeros(shape, dtype, device=sharding("residual", shape, self.decoder.mesh))


def waves(decoder: Decoder, requests: Sequence[Request]) -> Iterator[tuple[list[int], Wave]]:
    """Splits requests into waves that fit the memory budget, keeping those with like prompts together."""
    order = sorted(range(len(requests)), key=lambda index: requests[index].prompt)
    # Halved, since a wave rounds its slots up to a power of two.
    budget = decoder.working_bytes // memory.state_bytes(decoder.spec) // 2
    for part in buckets.groups([requests[index].size for index in order], budget):
        yield order[part], Wave(decoder, [requests[index] for index in order[part]])


def _reads_embeddings(requests: Sequence[Request]) -> bool:
    return any(isinstance(request.route, Policy) and request.route.embeddings_only for request in requests)


_pool = jax.jit(router.pool, static_argnums=2)


@jax.jit
def _take(table: Array, slots: Int[Array, "*slots"]) -> Array:
    return table[slots]


@functools.partial(jax.jit, donate_argnums=0)
def _put(table: Any, slots: Int[Array, " rows"], rows: Any) -> Any:
    """Padding aims past the table's end, and is dropped."""
    return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), table, rows)


@functools.partial(jax.jit, static_argnames="mesh")
def _to_cache(by_slot: KV, slots: Int[Array, "rows capacity"], mesh: Mesh) -> KV:
    dtype = backend.cache_dtype(by_slot.keys.dtype)
    return KV(*(constrain("cache", part[slots].swapaxes(1, 2).astype(dtype), mesh) for part in by_slot))
