"""How much memory a model needs on each device, and the mesh that follows from it."""

import dataclasses
import math

import jax
import numpy as np

from drllm_jax.errors import InputError
from drllm_jax.model import backend, sharding
from drllm_jax.model.spec import Spec

# The largest share of a device that weights may take: for the automatic mesh, and at all.
_COMFORTABLE, _LIMIT = 0.6, 0.9


def weight_bytes(spec: Spec, dtype: np.dtype, model: int) -> int:
    def count(shapes: dict[str, tuple[int, ...]]) -> int:
        return sum(
            math.prod(shape) // (1 if sharding.split_axis(name, shape, model) is None else model)
            for name, shape in shapes.items()
        )

    return (count(spec.layer_shapes()) * spec.num_layers + count(spec.outer_shapes())) * dtype.itemsize


def state_bytes(spec: Spec) -> int:
    """Per token of a prefill: a float32 state before a pass and after it."""
    return 2 * 4 * spec.width


def cache_bytes(spec: Spec, dtype: np.dtype, model: int) -> int:
    """Per token and device: keys and values for two passes of every layer."""
    return 2 * 2 * spec.num_layers * spec.kv_heads * spec.head_dim * backend.cache_dtype(dtype).itemsize // model


@dataclasses.dataclass(frozen=True)
class Layout:
    data: int
    model: int
    weight_bytes: int
    device_bytes: int

    @property
    def fits(self) -> bool:
        return self.weight_bytes <= _LIMIT * self.device_bytes

    def require_fit(self) -> None:
        if not self.fits:
            raise InputError(
                f"the weights need {self.weight_bytes / 2**30:.1f} GiB on each device of a "
                f"{self.data}x{self.model} mesh, and a device has {self.device_bytes / 2**30:.1f} GiB. "
                "Raise mesh.model, set model.dtype=bfloat16, or use a smaller model or a larger device"
            )


def plan(spec: Spec, dtype: np.dtype, data: int = 0, model: int = 0) -> Layout:
    """Fills in each mesh size that is 0. Replicas need no communication, so it makes as many as fit."""
    available = backend.device_bytes()
    if not model:
        sizes = sharding.model_axis_sizes()
        sizes = [size for size in sizes if size * data <= jax.device_count()] or sizes
        roomy = [size for size in sizes if weight_bytes(spec, dtype, size) <= _COMFORTABLE * available]
        model = roomy[0] if roomy and not data else sizes[-1]
    data = data or max(jax.local_device_count() // model, 1) * jax.process_count()
    return Layout(data, model, weight_bytes(spec, dtype, model), available)
