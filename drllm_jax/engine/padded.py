"""Prefill through the plain forward pass, for layers whose sequences cannot share a prefix."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from drllm_jax import buckets
from drllm_jax.engine.core import Engine, Request
from drllm_jax.engine.workspace import take
from drllm_jax.model.attention import KV, Cache
from drllm_jax.routing.policy import Plan


class Padded:
    """Answers what a finished `Wave` does. Each request has a row for its prompt, and one for each longer sequence."""

    def __init__(self, engine: Engine, requests: Sequence[Request], plans: list[Plan], *, keep_keys: bool):
        self.engine, self.requests, self.plans = engine, requests, plans
        owned = [dict.fromkeys([request.prompt] * keep_keys + [*request.sequences]) for request in requests]
        self._row = {key: row for row, key in enumerate((i, one) for i, own in enumerate(owned) for one in own)}
        self._first = np.cumsum([0, *map(len, owned)])
        self._width = buckets.fine_bucket(max(len(sequence) for _, sequence in self._row), 16)
        size = buckets.fine_bucket(len(self._row))
        tokens, mask = buckets.padded_rows([sequence for _, sequence in self._row], size, self._width)
        owners = buckets.padded(np.array([owner for owner, _ in self._row]), size)
        is_uniform = len({plan.gates_identity for plan in plans}) == 1
        output = engine.model(
            engine.put(tokens),
            engine.put(mask),
            np.array([plan.route for plan in plans])[owners],
            gates=engine.scales(plans[0]) if is_uniform else np.stack([engine.scales(plans[one]) for one in owners]),
            prompt_lengths=np.array([len(request.prompt) for request in requests])[owners],
            logits=False,
            memories=keep_keys,
        )
        self._states, self._memories = output.states.reshape(-1, engine.width), output.memories

    def predicting(self, row: int) -> list[np.ndarray]:
        request = self.requests[row]
        return [
            self._row[row, sequence] * self._width + len(request.prompt) - 1 + np.arange(len(tokens))
            for tokens, sequence in zip(request.continuations, request.sequences, strict=False)
        ]

    def last(self, rows: np.ndarray) -> np.ndarray:
        return self._first[rows] * self._width + np.array([len(self.requests[row].prompt) - 1 for row in rows])

    def states(self, slots: np.ndarray) -> Float[Array, "*slots width"]:
        return take(self._states, slots.astype(np.int32))

    def memory(self, layer: int, count: int, rows: np.ndarray, capacity: int) -> Any:
        assert self._memories
        return resized(self._memories[layer][count - 1], self._first[rows], capacity, self.engine.mesh)


@functools.partial(jax.jit, static_argnames=("capacity", "mesh"))
def resized(memory: Any, rows: Int[Array, " kept"], capacity: int, mesh: Mesh) -> Any:
    """A layer's memory of `rows` alone, with room for `capacity` tokens where it holds keys and values."""

    def fitted(part: Array, axis: int) -> Array:
        return jax.lax.pad(
            part[rows],
            part.dtype.type(0),
            [(0, (capacity - size) * (at == axis), 0) for at, size in enumerate(part.shape)],
        )

    def one(part: Any) -> Any:
        part = Cache.of(part) if isinstance(part, KV) else part
        return Cache(fitted(part.keys, 3), fitted(part.values, 2)).on(mesh) if isinstance(part, Cache) else part[rows]

    return jax.tree.map(one, memory, is_leaf=lambda part: isinstance(part, KV | Cache))
