"""One replica's model, prepared for programs that each run a single layer.

The host knows every route, so it dispatches only the passes that are needed. No program holds a condition or a
whole model: nothing waits for the host, and a compilation serves all layers and routes.
"""

import copy
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from drllm_jax.model import backend, memory
from drllm_jax.model.sharding import replicate
from drllm_jax.model.transformer import Transformer
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.tasks.tokenizer import Tokens


class Request(NamedTuple):
    prompt: Tokens
    plan: Plan | Policy  # given, or decided on the way from the prompt alone
    continuations: tuple[Tokens, ...] = ()

    @property
    def sequences(self) -> tuple[Tokens, ...]:
        # A continuation's last token is predicted, and never fed in.
        return tuple(self.prompt + tokens[:-1] for tokens in self.continuations) or (self.prompt,)

    @property
    def size(self) -> int:
        """No fewer than its distinct tokens."""
        return len(self.prompt) + sum(len(tokens[1:]) for tokens in self.continuations)


@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    tree: Any


# Equal structures become one object, so that `jit` compares them by identity.
_structure = functools.cache(_Structure)


@functools.partial(jax.tree_util.register_dataclass, data_fields=["leaves"], meta_fields=["structure"])
@dataclasses.dataclass(frozen=True)
class Flat:
    """A module that is flattened once. Doing so at every call would cost more than a small layer does."""

    leaves: list[Any]
    structure: _Structure

    @classmethod
    def of(cls, module: Any) -> Self:
        leaves, tree = jax.tree.flatten(module)
        return cls(leaves, _structure(tree))

    @property
    def module(self) -> Any:
        return jax.tree.unflatten(self.structure.tree, self.leaves)


class Engine:
    def __init__(self, model: Transformer, weight_bytes: int):
        """`weight_bytes` is what the model takes of each of its devices."""
        self.model, self.mesh, self._weight_bytes = model, model.vocabulary.mesh, weight_bytes
        self.vocabulary, self.layers = Flat.of(model.vocabulary), [Flat.of(layer) for layer in model.layers]
        self.vocab, self.width = model.vocabulary.table.weight.shape
        self.num_layers, self.footprint = len(self.layers), memory.Footprint.of(model)
        self.layer_footprints = memory.Footprint.by_layer(model)
        self.shares_prefixes = all(layer.attention.shares_prefixes for layer in model.layers)
        self.memory_shapes = memory.memory_shapes(model.layers[0])
        ones = self._ones = np.ones((self.num_layers, 2, self.width), np.float32)
        # Gates and policies go to the devices once, and not at every call. The caches do not refer to the engine,
        # or its weights would outlive it until the next garbage collection.
        put = self.put = functools.partial(replicate, mesh=self.mesh)
        self.gates = functools.lru_cache(16)(lambda plan: put(list(ones if plan.scales is None else plan.scales)))
        self.placed = functools.lru_cache(8)(put)

    @property
    def working_bytes(self) -> int:
        return backend.working_bytes(self._weight_bytes)

    def scales(self, plan: Plan) -> np.ndarray:
        """[layers, 2, width]"""
        return self._ones if plan.scales is None else plan.scales

    def with_layers(self, layers: Sequence[Any], *, shares_prefixes: bool) -> Self:
        """The same engine for layers that wrap this one's, as a baseline's do."""
        other = copy.copy(self)
        other.model, other.layers = Transformer(self.model.vocabulary, layers), list(map(Flat.of, layers))
        other.shares_prefixes &= shares_prefixes
        return other


@jax.jit
def embed(vocabulary: Flat, tokens: jax.Array) -> jax.Array:
    return vocabulary.module.embed(tokens)
