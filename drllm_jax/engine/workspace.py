"""Where a wave keeps its states and keys on the device, and what it leaves for the next wave."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from drllm_jax import buckets
from drllm_jax.engine.core import Engine, Request
from drllm_jax.model import backend
from drllm_jax.model.sharding import sharding
from drllm_jax.routing.policy import Plan


class Table:
    """Arrays with one row, a **slot**, for each token of a pass. It grows as needed."""

    def __init__(self, row: Any, mesh: Mesh, capacity: int):
        """`row` gives the shape and type of one slot's arrays."""
        self._mesh, self.pinned = mesh, np.zeros(buckets.bucket(capacity, 1024), bool)
        self.data = jax.tree.map(lambda part: _zeros(mesh, (len(self.pinned), *part.shape), part.dtype)(), row)

    def allocate(self, count: int, busy: np.ndarray | None = None) -> np.ndarray:
        """Slots that are neither pinned nor `busy`."""
        taken = self.pinned.copy()
        if busy is not None:
            taken[busy] = True
        if (missing := count - int(np.count_nonzero(~taken))) > 0:
            capacity = buckets.fine_bucket(len(taken) + missing)
            self.data = _grow(self.data, capacity)
            self.pinned, taken = buckets.padded(self.pinned, capacity), buckets.padded(taken, capacity)
        return np.flatnonzero(~taken)[:count].astype(np.int32)

    def read(self, slots: np.ndarray) -> Any:
        return take(self.data, slots.astype(np.int32, copy=False))

    def write(self, slots: np.ndarray, rows: Any, size: int) -> None:
        """`rows` has `size` rows. Those beyond the slots are padding, which aims past the end and is dropped."""
        self.data = _put(self.data, buckets.padded(slots, size, len(self.pinned)), rows)


class Slots(NamedTuple):
    """Where one pass put the results for a request's tokens."""

    states: np.ndarray
    keys: np.ndarray


class Workspace:
    """One that `remembers` lets a later request start where its route leaves an earlier one's."""

    def __init__(self, engine: Engine, *, states: int, keys: int, remembers: bool = False):
        shapes, self.remembers = engine.memory_shapes.keys, remembers
        key = jax.ShapeDtypeStruct((shapes.shape[1], shapes.shape[3]), backend.cache_dtype(shapes.dtype))
        self.states = Table(jax.ShapeDtypeStruct((engine.width,), np.float32), engine.mesh, states)
        self.keys = Table(type(engine.memory_shapes)(key, key), engine.mesh, keys)
        # By a request's sequences, and then by the passes that they have been through.
        self.passes: dict[Hashable, dict[Hashable, Slots]] = {}

    def forget_all_but(self, requests: Iterable[Request]) -> None:
        """Keeps only the passes that these requests, which have plans, went through."""
        known, self.passes = self.passes, {}
        self.states.pinned[:] = self.keys.pinned[:] = False
        for request in requests:
            plan, sequences = request.plan, request.sequences
            assert isinstance(plan, Plan)
            own, kept = known.get(sequences, {}), self.passes.setdefault(sequences, {})
            for layer, passes in enumerate(plan.route):
                for name in (history(plan.gates_identity, plan.route[:layer], count + 1) for count in range(passes)):
                    if name in own and name not in kept:
                        kept[name] = slots = own[name]
                        self.states.pinned[slots.states] = self.keys.pinned[slots.keys] = True


def history(gates_identity: str, earlier: Sequence[int], count: int) -> Hashable:
    """What a workspace calls a pass: the gates, the counts of the layers before, and which pass of its layer it is."""
    return gates_identity, bytes(earlier), count


@functools.cache
def _zeros(mesh: Mesh, shape: tuple[int, ...], dtype: Any) -> Any:
    # `jnp.zeros(device=...)` would fill them on the first device, and copy them from there.
    return jax.jit(lambda: jnp.zeros(shape, dtype), out_shardings=sharding("residual", shape, mesh))


@functools.partial(jax.jit, static_argnames="capacity")
def _grow(table: Any, capacity: int) -> Any:
    return jax.tree.map(lambda part: jnp.pad(part, [(0, capacity - len(part)), *[(0, 0)] * (part.ndim - 1)]), table)


@jax.jit
def take(table: Any, slots: jax.Array) -> Any:
    return jax.tree.map(lambda part: part[slots], table)


@functools.partial(jax.jit, donate_argnums=0)
def _put(table: Any, slots: jax.Array, rows: Any) -> Any:
    def put(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[slots].set(new.reshape(-1, *old.shape[1:]).astype(old.dtype), mode="drop")

    return jax.tree.map(put, table, rows)
