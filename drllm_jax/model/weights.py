"""How a family asks for its weights. The same requests load a model, or only list its tensors and their sizes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import Mesh

from drllm_jax.model.layers import Linear, Projections

Shape = tuple[int, ...]


class Wanted(NamedTuple):
    """One array of the model, and the checkpoint's tensors that it is made of."""

    tensors: dict[str, Shape]
    assemble: Callable[[list[np.ndarray]], np.ndarray]
    shape: Shape
    rule: str  # a key of `sharding.RULES` for a matrix; "" for what is small, float32 and on every device


@dataclasses.dataclass(frozen=True)
class Weights:
    """The tensors under one prefix of their Hugging Face names."""

    fetch: Callable[[Wanted], Any]
    mesh: Mesh
    dtype: np.dtype  # of products
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def array(self, name: str, shape: Shape, rule: str = "") -> Any:
        return self.fetch(Wanted({self.prefix + name: shape}, lambda parts: parts[0], shape, rule))

    def stacked(self, names: Sequence[str], shape: Shape, rule: str) -> Any:
        return self.fetch(Wanted({self.prefix + name: shape for name in names}, np.stack, (len(names), *shape), rule))

    def linear(self, name: str, out: int, into: int, *, bias: bool = False, rule: str = "narrowing") -> Linear:
        weight = self.array(f"{name}.weight", (out, into), rule)
        return Linear(weight, self.array(f"{name}.bias", (out,)) if bias else None, self.dtype)

    def projections(self, sizes: Mapping[str, int], into: int, *, bias: bool = False) -> Projections:
        shards = 1 if any(size % self.mesh.size for size in sizes.values()) else self.mesh.size

        def interleave(parts: list[np.ndarray]) -> np.ndarray:
            slices = [np.split(part, shards) for part in parts]
            return np.concatenate([part[shard] for shard in range(shards) for part in slices])

        def joined(kind: str, rest: Shape, rule: str) -> Any:
            tensors = {f"{self.prefix}{name}.{kind}": (size, *rest) for name, size in sizes.items()}
            return self.fetch(Wanted(tensors, interleave, (sum(sizes.values()), *rest), rule))

        linear = Linear(joined("weight", (into,), "widening"), joined("bias", (), "") if bias else None, self.dtype)
        return Projections(linear, tuple(sizes.values()), shards)
