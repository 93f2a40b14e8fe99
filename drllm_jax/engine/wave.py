"""Prefill for many (prompt, plan) pairs at once, with nothing computed twice.

A token's state depends only on the tokens before it and on the passes made so far, its **history**. Requests that
agree on both share that state. Take the prompt `a b` under the routes 11 and 12, and `a c` under 11:

    entries          a b   a b   a c     one for each token of each request
    layer 0          three states: a, b, c
    layer 1, first   three states, as the histories are still alike
    layer 1, second  two states: a and b of the second request, whose history is now its own

The host tracks which states are distinct, and the device runs each pass over those alone.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from drllm_jax import buckets
from drllm_jax.engine import forest
from drllm_jax.engine.core import Engine, Flat, Request, embed
from drllm_jax.engine.forest import Forest, Tile
from drllm_jax.engine.workspace import Slots, Workspace, history
from drllm_jax.model import backend
from drllm_jax.model.attention import KV, Cache
from drllm_jax.model.sharding import constrain
from drllm_jax.routes import EXECUTE, REPEAT, dense
from drllm_jax.routing import policy as policies
from drllm_jax.routing.policy import Plan, Policy, State
from drllm_jax.routing.pooling import Pooled, pool

# A tile's tokens times their depth stay below this, which bounds the keys that its runs gather.
_TILE_AREA = 2**24


class Wave:
    def __init__(self, engine: Engine, requests: Sequence[Request], space: Workspace, *, keep_keys: bool = False):
        """Embeds the requests, and starts their policies. `keep_keys` is needed for decoding to follow."""
        self.engine, self.requests, self._space = engine, requests, space
        self._keeps_keys = keep_keys or space.remembers
        self._sequences = [request.sequences for request in requests]
        self._forest = trees = Forest.of(sequence for own in self._sequences for sequence in own)
        # Sorted node numbers list a request's prompt first, in order.
        merged = functools.cache(lambda own: np.unique(np.concatenate([trees.paths[sequence] for sequence in own])))
        nodes = list(map(merged, self._sequences))
        self._bounds = np.cumsum([0, *map(len, nodes)])
        self._lengths = np.array([len(request.prompt) for request in requests], np.int32)
        # For each entry: its node, its request, and the slot of its current state.
        self._node, self._owner = np.concatenate(nodes), np.repeat(np.arange(len(nodes)), np.diff(self._bounds))
        slots = space.states.allocate(len(trees.token))
        self._slot = slots[self._node]
        for start, size in buckets.tiles(len(slots), backend.current().tile, backend.current().least_tile):
            tokens = buckets.padded(trees.token[start : start + size], size)
            space.states.write(slots[start : start + size], embed(engine.vocabulary, tokens), size)

        unrouted = Plan(dense(engine.num_layers))
        self._plans = [request.plan if isinstance(request.plan, Plan) else unrouted for request in requests]
        self._counts = np.array([plan.route for plan in self._plans], np.int32)
        self._undecided: dict[Policy, tuple[np.ndarray, State]] = {}
        for policy in dict.fromkeys(request.plan for request in requests if isinstance(request.plan, Policy)):
            self._start(policy, np.flatnonzero([request.plan is policy for request in requests]))
        # Requests share nothing unless their gates are the same.
        self._gating = np.unique([plan.gates_identity for plan in self._plans], return_inverse=True)[1]
        self._history = self._gating
        self._key_slots: dict[tuple[int, int], np.ndarray] = {}  # by (layer, count), for each entry

    @property
    def plans(self) -> list[Plan]:
        return [
            Plan(tuple(route), plan.gates_identity, plan.scales)
            for route, plan in zip(self._counts.tolist(), self._plans, strict=True)
        ]

    def run(self, *, only_to_decide: bool = False) -> None:
        """Runs all layers, or only those before the last that a router may still edit."""
        layers = self.engine.num_layers
        for layer in range(layers):
            for policy in list(self._undecided):
                self._step(policy, layer)
            routers = [policy.routers for policy in self._undecided if policy.routers]
            if only_to_decide and not any(one.can_edit(later) for one in routers for later in range(layer + 1, layers)):
                return
            for count in (EXECUTE, REPEAT):
                if (active := self._counts[:, layer] >= count).any():
                    self._run_pass(layer, count, active)

    def predicting(self, row: int) -> list[np.ndarray]:
        """For each continuation, the slots of the final states that predict its tokens."""
        request, own = self.requests[row], slice(*self._bounds[row : row + 2])
        paths = (self._forest.paths[sequence][len(request.prompt) - 1 :] for sequence in self._sequences[row])
        return [
            self._slot[own][self._node[own].searchsorted(path[: len(tokens)])]
            for tokens, path in zip(request.continuations, paths, strict=False)
        ]

    def last(self, rows: np.ndarray) -> np.ndarray:
        """The slots of the final states of the prompts' last tokens."""
        return self._slot[self._bounds[rows] + self._lengths[rows] - 1]

    def states(self, slots: np.ndarray) -> Float[Array, "*slots width"]:
        return self._space.states.read(slots)

    def memory(self, layer: int, count: int, rows: np.ndarray, capacity: int) -> Cache:
        """One pass's keys and values for the prompts of `rows`, as a cache with room for `capacity` tokens."""
        slots = self._key_slots[layer, count][self._prompt_entries(rows, capacity)]
        return _as_cache(self._space.keys.data, slots, self.engine.mesh)

    def _run_pass(self, layer: int, count: int, active: np.ndarray) -> None:
        """Moves each entry of the `active` requests to the slot of its state after one more pass."""
        key_slots, todo = np.zeros_like(self._slot), active.copy()
        notes = {row: self._note(row, layer, count) for row in np.flatnonzero(active) if self._space.remembers}
        for row, (passes, name) in notes.items():
            if name in passes:
                own, todo[row] = slice(*self._bounds[row : row + 2]), False
                self._slot[own], key_slots[own] = passes[name]
        for gating in np.unique(self._gating[todo]):
            rows = todo & (self._gating == gating)
            entries, gates = np.flatnonzero(rows[self._owner]), self.engine.gates(self._gates_of(rows.argmax()))
            self._slot[entries], key_slots[entries] = self._compute(self.engine.layers[layer], gates[layer], entries)
        for row, (passes, name) in notes.items():
            own = slice(*self._bounds[row : row + 2])
            passes.setdefault(name, Slots(self._slot[own].copy(), key_slots[own]))
        if self._keeps_keys:
            self._key_slots[layer, count] = key_slots
        self._history = np.unique(self._history * 2 + active, return_inverse=True)[1]

    def _compute(self, layer: Flat, gates: Array, entries: np.ndarray) -> Slots:
        """Passes the distinct states among `entries` through the layer, into free slots."""
        trees, space = self._forest, self._space
        # Sorted by history and then by node, the distinct states again form a depth-first forest.
        stride = len(trees.token) + 1
        order = self._history[self._owner[entries]] * stride + self._node[entries]
        order, first, inverse = np.unique(order, return_index=True, return_inverse=True)
        nodes, sources = order % stride, self._slot[entries[first]]
        depth, end = trees.depth[nodes], order.searchsorted(order - nodes + trees.end[nodes])
        targets = Slots(space.states.allocate(len(nodes), busy=self._slot), space.keys.allocate(len(nodes)))
        space.states.pinned[targets.states], space.keys.pinned[targets.keys] = space.remembers, self._keeps_keys

        spans = buckets.tiles(len(nodes), tile_size(int(depth.max())), backend.current().least_tile)
        for piece in forest.pieces(depth, end, spans):
            size, tile = piece.tile.end.size, piece.tile._replace(past=space.keys.read(targets.keys[piece.past]))
            y, keys = tile_pass(layer, self.states(buckets.padded(sources[piece.nodes], size)), tile, gates)
            space.states.write(targets.states[piece.nodes], y, size)
            space.keys.write(targets.keys[piece.nodes], keys, size)
        return Slots(targets.states[inverse], targets.keys[inverse])

    def _gates_of(self, row: Any) -> Plan:
        return Plan((), self._plans[row].gates_identity, self._plans[row].scales)

    def _note(self, row: Any, layer: int, count: int) -> tuple[dict[Any, Slots], Any]:
        """Where the workspace notes the passes of the row's sequences, and what it calls this one."""
        name = history(self._plans[row].gates_identity, self._counts[row, :layer].tolist(), count)
        return self._space.passes.setdefault(self._sequences[row], {}), name

    def _start(self, policy: Policy, rows: np.ndarray) -> None:
        placed = self.engine.placed(policy)
        state = _joined([policies.start(placed, pooled) for _, pooled in self._pooled(policy, rows)], len(rows))
        self._counts[rows] = state.route
        for row, plan in zip(rows, policy.plans(state.profile.tolist()), strict=True):
            self._plans[row] = plan
        self._keep_open(policy, rows, state)

    def _step(self, policy: Policy, layer: int) -> None:
        if policy.routers and policy.routers.must_look(layer):
            placed, (rows, state) = self.engine.placed(policy), self._undecided.pop(policy)
            parts = [
                policies.step(placed, layer, _rows_of(state, batch), pooled)
                for batch, pooled in self._pooled(policy, rows)
            ]
            state = _joined(parts, len(rows))
            self._counts[rows] = state.route
            self._keep_open(policy, rows, state)

    def _keep_open(self, policy: Policy, rows: np.ndarray, state: State) -> None:
        if (is_open := np.asarray(state.is_open)).any():
            self._undecided[policy] = (rows[is_open], _rows_of(state, is_open))

    def _pooled(self, policy: Policy, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Pooled]]:
        """The prompts' current states, in batches of static shape, each with its padded indices into `rows`."""
        width = buckets.bucket(int(self._lengths[rows].max()), 32)
        largest = max(8 * backend.current().tile // width, 1)
        for start, size in buckets.tiles(len(rows), largest, smallest=max(largest // 16, 1)):
            batch = np.minimum(np.arange(start, start + size), len(rows) - 1)
            entries, positions = self._prompt_entries(rows[batch], width), np.tile(np.arange(width), (size, 1))
            tokens, is_prompt = self._forest.token[self._node[entries]], positions < self._lengths[rows[batch], None]
            yield batch, pool(self.states(self._slot[entries]), tokens, positions, is_prompt, policy.windows)

    def _prompt_entries(self, rows: np.ndarray, width: int) -> np.ndarray:
        """[rows, width]. Positions past a prompt's end repeat its last."""
        return self._bounds[rows, None] + np.minimum(np.arange(width), self._lengths[rows, None] - 1)


def tile_size(depth: int) -> int:
    return min(backend.current().tile, max(_TILE_AREA // buckets.bucket(depth), 256))


@jax.jit
def tile_pass(
    layer: Flat, x: Float[Array, "size width"], tile: Tile, gates: Float[Array, "2 width"]
) -> tuple[Float[Array, "runs run width"], KV]:
    module = layer.module
    y, keys = module(x.reshape(*tile.positions.shape, -1), tile, gates)
    return y, jax.tree.map(lambda part: constrain("residual", part, module.mesh), keys)


@functools.partial(jax.jit, static_argnames="mesh")
def _as_cache(table: KV, slots: Int[Array, "rows capacity"], mesh: Mesh) -> Cache:
    heads = np.arange(table.keys.shape[1])[:, None]
    return Cache.of(KV(*(part[slots[:, None], heads] for part in table))).on(mesh)


def _rows_of(state: State, rows: np.ndarray) -> State:
    return jax.tree.map(lambda part: part[rows], state)


def _joined(states: list[State], rows: int) -> State:
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *jax.device_get(states))
