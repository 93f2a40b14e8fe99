"""How much memory and arithmetic a model needs, and the mesh that follows from it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from drllm_jax.errors import InputError
from drllm_jax.model import backend, convert, sharding
from drllm_jax.model.attention import KV, Rows
from drllm_jax.model.families import Spec
from drllm_jax.model.layers import Layer, Linear
from drllm_jax.model.transformer import Transformer

# The largest share of a device that weights may take: for the automatic mesh, and at all.
_COMFORTABLE, _LIMIT = 0.6, 0.9


def weight_bytes(spec: Spec, storage: np.dtype, model: int) -> int:
    """On each of a replica's `model` devices."""
    return sum(
        math.prod(array.shape)
        * (storage.itemsize if array.rule else 4)
        // (1 if sharding.split_axis(array.rule, array.shape, model) is None else model)
        for array in convert.wanted(spec)
    )


def active_parameters(module: Any) -> int:
    """The weights that each token meets, which is half of the operations that it costs."""
    mixtures = _parts(module, lambda part: hasattr(part, "idle_parameters"))
    return sum(leaf.size for leaf in jax.tree.leaves(module)) - sum(part.idle_parameters for part in mixtures)


def memory_shapes(layer: Layer) -> Any:
    """What a layer remembers of one token."""
    width = layer.mlp_norm.weight.shape[0]
    real: Any = np.ones((1, 1), bool)
    arguments = (np.ones((1, 1, width), np.float32), Rows(real.astype(np.int32), real, real), np.ones((2, width)))
    return jax.eval_shape(type(layer).__call__, layer, *arguments)[1]


class Footprint(NamedTuple):
    """Bytes for one pass of a layer, before any split over devices."""

    state: int  # for each token
    cache: int  # for each token
    recurrent: int  # for each sequence
    products: int  # for each token: what training keeps for its backward pass

    @classmethod
    def of(cls, model: Transformer) -> "Footprint":
        """Of the most demanding layer, in each respect."""
        return cls(*map(max, zip(*cls.by_layer(model), strict=True)))

    @classmethod
    def by_layer(cls, model: Transformer) -> list["Footprint"]:
        kinds = [jax.tree.structure(layer) for layer in model.layers]
        found = {kind: cls._of_layer(layer) for kind, layer in dict(zip(kinds, model.layers, strict=True)).items()}
        return [found[kind] for kind in kinds]

    @classmethod
    def _of_layer(cls, layer: Layer) -> "Footprint":
        width = layer.mlp_norm.weight.shape[0]
        parts = jax.tree.leaves(memory_shapes(layer), is_leaf=lambda part: isinstance(part, KV))
        cache = sum(2 * p.keys.size * backend.cache_dtype(p.keys.dtype).itemsize for p in parts if isinstance(p, KV))
        outputs = [part.weight.shape[0] for part in _parts(layer, lambda part: isinstance(part, Linear))]
        outputs += [part.chosen * width for part in _parts(layer, lambda part: hasattr(part, "chosen"))]
        recurrent = sum(4 * part.size for part in parts if not isinstance(part, KV))
        return cls(4 * width, cache, recurrent, 4 * (width + sum(outputs)))


def _parts(module: Any, is_wanted: Any) -> list[Any]:
    return list(filter(is_wanted, jax.tree.leaves(module, is_leaf=is_wanted)))


@dataclasses.dataclass(frozen=True)
class Layout:
    data: int
    model: int
    storage: np.dtype  # of the weights
    weight_bytes: int
    device_bytes: int

    def require_fit(self) -> None:
        if self.weight_bytes > _LIMIT * self.device_bytes:
            raise InputError(
                f"the weights need {self.weight_bytes / 2**30:.1f} GiB on each device of a "
                f"{self.data}x{self.model} mesh, and JAX has {self.device_bytes / 2**30:.1f} GiB there. "
                "Raise mesh.model, set model.dtype=bfloat16, or use a smaller model or a larger device"
                + ("" if backend.current().is_cpu else "; on a GPU, XLA_PYTHON_CLIENT_MEM_FRACTION sets JAX's share")
            )


def is_narrow(spec: Spec) -> bool:
    """Whether the checkpoint has 16-bit weights."""
    return (spec.config.get("dtype") or spec.config.get("torch_dtype")) in ("bfloat16", "float16")


def plan(spec: Spec, dtype: np.dtype, data: int = 0, model: int = 0) -> Layout:
    """Fills in each mesh size that is 0. Replicas need little communication, so it makes as many as fit."""
    available, storage = backend.device_bytes(), dtype
    # Widening a 16-bit checkpoint at each product is as exact as doing so once. Only a CPU is slower for it.
    if is_narrow(spec) and (not backend.current().is_cpu or weight_bytes(spec, dtype, 1) > _COMFORTABLE * available):
        storage = jnp.dtype(jnp.bfloat16)
    if not model:
        sizes = sharding.model_axis_sizes()
        sizes = [size for size in sizes if size * data <= jax.device_count()] or sizes
        roomy = [size for size in sizes if weight_bytes(spec, storage, size) <= _COMFORTABLE * available]
        model = roomy[0] if roomy and not data else sizes[-1]
    data = data or max(jax.local_device_count() // model, 1) * jax.process_count()
    return Layout(data, model, storage, weight_bytes(spec, storage, model), available)
