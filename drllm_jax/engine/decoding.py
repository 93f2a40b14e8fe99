"""Cached steps for a batch whose rows each have their own plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from drllm_jax import buckets
from drllm_jax.engine.core import Engine, Flat, embed
from drllm_jax.engine.padded import resized
from drllm_jax.engine.sampling import Sampling, sample
from drllm_jax.model.attention import Cache, Rows
from drllm_jax.model.sharding import constrain
from drllm_jax.routes import EXECUTE, REPEAT
from drllm_jax.routing.policy import Plan

# (layer, count, rows, capacity) gives that pass's memory of those rows, with room for that many tokens.
Fetch = Callable[[int, int, np.ndarray, int], Any]


class Pass(NamedTuple):
    """One pass of one layer. Each has a memory of its own, as in a model whose layer was physically doubled."""

    layer: Flat
    seat: np.ndarray  # for each row of the batch, its row in the memory
    # A pass that few rows need runs on those alone. The padding aims past the batch.
    picked: Int[Array, " rows"] | None
    active: Bool[Array, " rows"]
    gates: Float[Array, "rows 2 width"]


def pass_rows(members: int, size: int) -> int:
    """The rows that a pass runs on, if `members` of a batch of `size` need it."""
    few = buckets.bucket(members, base=4)
    return few if few <= size // 2 else size


class Batch:
    def __init__(self, engine: Engine, plans: Sequence[Plan], capacity: int, fetch: Fetch):
        self._engine, self._plans, self.capacity = engine, plans, capacity
        self.size = buckets.fine_bucket(len(plans))
        self._passes: dict[tuple[int, int], Pass] = {}
        self._memories: dict[tuple[int, int], Any] = {}
        counts, placed = np.array([plan.route for plan in plans]), {}
        is_gated = any(plan.scales is not None for plan in plans)
        for layer, count in ((layer, count) for layer in range(engine.num_layers) for count in (EXECUTE, REPEAT)):
            if not len(members := np.flatnonzero(counts[:, layer] >= count)):
                continue
            seats = pass_rows(len(members), self.size)
            seated = buckets.padded(members, seats, self.size) if seats < self.size else np.arange(self.size)
            active = np.isin(seated, members)
            rows, seat = np.where(active, seated, members[0]), np.zeros(self.size, np.int32)
            seat[members] = np.flatnonzero(active)
            # Most passes are alike but for their weights, and can share what goes to the device.
            if (key := (members.tobytes(), layer * is_gated)) not in placed:
                gates = np.stack([engine.scales(plans[row])[layer] for row in rows])
                placed[key] = engine.put((seated.astype(np.int32) if len(seated) < self.size else None, active, gates))
            self._passes[layer, count] = Pass(engine.layers[layer], seat, *placed[key])
            self._memories[layer, count] = fetch(layer, count, rows, capacity)

    def step(self, tokens: Int[Array, "rows tokens"], positions: Int[Array, "rows tokens"]) -> Array:
        """The final states of `tokens`. It only queues work on the device, and never waits for it."""
        x = embed(self._engine.vocabulary, tokens)
        for key, (layer, _, picked, active, gates) in self._passes.items():
            own = (x, positions) if picked is None else _pick((x, positions), picked)
            y, self._memories[key] = cached_pass(layer, *own, active, gates, self._memories[key])
            x = y if picked is None else _put_back(x, picked, y)
        return x

    def narrowed(self, rows: Sequence[int], capacity: int) -> "Batch":
        """A batch of `rows` alone, which takes over this one's memories."""

        def fetch(layer: int, count: int, wanted: np.ndarray, capacity: int) -> Any:
            seats = self._passes[layer, count].seat[np.array(rows)[wanted]]
            return resized(self._memories.pop((layer, count)), seats, capacity, self._engine.mesh)

        return Batch(self._engine, [self._plans[row] for row in rows], capacity, fetch)


@functools.partial(jax.jit, donate_argnames="memory")
def cached_pass(
    layer: Flat,
    x: Float[Array, "rows tokens width"],
    positions: Int[Array, "rows tokens"],
    active: Bool[Array, " rows"],
    gates: Float[Array, "rows 2 width"],
    memory: Any,
) -> tuple[Float[Array, "rows tokens width"], Any]:
    module, real = layer.module, jnp.ones(positions.shape, bool)
    y, memory = module(x, Rows(positions, real, ~real, memory), gates)
    if isinstance(memory, Cache):
        memory = memory.on(module.mesh)
    return jnp.where(active[:, None, None], y, x), memory


@functools.partial(jax.jit, static_argnames="sampling")
def next_tokens(
    vocabulary: Flat,
    x: Float[Array, "rows tokens width"],
    positions: Int[Array, "rows tokens"],
    streams: Int[Array, " rows"],
    sampling: Sampling,
) -> tuple[Int[Array, "rows tokens"], Int[Array, "rows tokens"]]:
    """The token that follows each state, and its position."""
    module, positions = vocabulary.module, positions + 1
    logits = module.logits(x.reshape(-1, x.shape[-1]))
    tokens = sample(logits, jnp.repeat(streams, x.shape[1]), positions.ravel(), sampling).reshape(positions.shape)
    return jax.tree.map(lambda part: constrain("residual", part, module.mesh), (tokens, positions))


@jax.jit
def _pick(arrays: Any, rows: Array) -> Any:
    return jax.tree.map(lambda part: part.at[rows].get(mode="clip"), arrays)


@jax.jit
def _put_back(x: Array, rows: Array, y: Array) -> Array:
    return x.at[rows].set(y, mode="drop")
