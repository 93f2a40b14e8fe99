"""The (data, model) mesh, and the one table that says how arrays lie on it.

Each row of the mesh is a replica: a whole copy of the model, split over that row's devices.
"""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from drllm_jax.errors import InputError

# The axes that may be split over `model`, in order of preference. The first that divides evenly is taken.
# Arrays that are not named here, or have no such axis, are replicated.
RULES: dict[str, tuple[int, ...]] = {
    # Weights, [..., out, in]. Those that widen the stream split their outputs, and those that end a sublayer
    # their inputs, so that a sublayer needs one sum over devices.
    "widening": (-2, -1),
    "narrowing": (-1, -2),
    # [rows, kv_heads, ...]. With fewer KV heads than devices, the rows or positions split.
    "cached_keys": (1, 0, 3),
    "cached_values": (1, 0, 2),
    # Activations.
    "features": (-1,),
    "rows": (0,),
    "residual": (),
}


def split_axis(name: str, shape: tuple[int, ...], model: int) -> int | None:
    even = (axis % len(shape) for axis in RULES.get(name, ()) if shape[axis] % model == 0)
    return next(even, None) if model > 1 else None


def sharding(name: str, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    axis = split_axis(name, shape, mesh.shape["model"])
    return NamedSharding(mesh, PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, "model"))


def constrain(name: str, x: jax.Array, mesh: Mesh) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, sharding(name, x.shape, mesh))


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Copies host arrays to each of a replica's devices."""
    return jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))


def model_axis_sizes() -> list[int]:
    """A replica stays within one host, so that hosts never wait for each other's programs."""
    local = jax.local_device_count()
    return [size for size in range(1, local + 1) if local % size == 0]


def replica_meshes(data: int, model: int) -> list[Mesh]:
    """This process's rows of a data x model mesh."""
    hosts, local = jax.process_count(), jax.local_devices()
    if data < 1 or model < 1 or data % hosts or data // hosts * model > len(local):
        raise InputError(
            f"a {data}x{model} mesh does not fit {hosts} host(s) with {len(local)} device(s) each: "
            "mesh.data must be a multiple of the hosts, and a replica must lie within one host"
        )
    rows = np.array(local[: data // hosts * model]).reshape(-1, 1, model)
    return [Mesh(row, ("data", "model"), axis_types=(AxisType.Auto, AxisType.Auto)) for row in rows]
