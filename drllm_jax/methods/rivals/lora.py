"""LoRA (Hu et al. 2021), of rank 8 on every linear map of a layer."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from drllm_jax.methods.backprop import Adapter, Params, Passed
from drllm_jax.model import backend
from drllm_jax.model.attention import Context
from drllm_jax.model.layers import Layer, Linear, Projections, States

_RANK, _SCALE = 8, 2.0


@dataclasses.dataclass(frozen=True)
class LoRA(Adapter):
    """Its work is that of the plain layer, since the low-rank maps can be merged into the weights."""

    rate: float = 1e-3

    def initial(self, layer: Layer, index: int, depth: int, rng: np.random.Generator) -> Params:
        shapes = [shape for part in jax.tree.leaves(layer, _is_map) if _is_map(part) for shape in _shapes(part)]
        return {
            "down": [rng.uniform(-1, 1, (_RANK, into)).astype(np.float32) / into**0.5 for _, into in shapes],
            "up": [np.zeros((out, _RANK), np.float32) for out, _ in shapes],
        }

    def __call__(self, layer: Layer, own: Params, x: States, context: Context) -> Passed:
        factors = zip(own["down"], own["up"], strict=True)

        def adapted(part: Any) -> Any:
            return _Adapted(part, [next(factors) for _ in _shapes(part)]) if _is_map(part) else part

        return Passed(*jax.tree.map(adapted, layer, is_leaf=_is_map)(x, context, jnp.ones((2, 1))))


@dataclasses.dataclass(frozen=True)
class _Adapted:
    inner: Linear | Projections
    factors: list[tuple[Any, Any]]

    def __call__(self, x: States) -> Any:
        outputs, tree = jax.tree.flatten(self.inner(x))
        changes = [backend.linear(backend.linear(x, down, np.float32), up, np.float32) for down, up in self.factors]
        return jax.tree.unflatten(tree, [y + _SCALE * change for y, change in zip(outputs, changes, strict=True)])


def _is_map(part: Any) -> bool:
    return isinstance(part, Linear | Projections)


def _shapes(part: Linear | Projections) -> list[tuple[int, ...]]:
    if isinstance(part, Linear):
        return [part.weight.shape]
    return [(size, part.linear.weight.shape[1]) for size in part.sizes]
