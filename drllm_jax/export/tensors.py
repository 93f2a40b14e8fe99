"""An export's tensors: the base model's, the same with a plan built in, and a policy's."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from drllm_jax import buckets
from drllm_jax.export.manifest import Files
from drllm_jax.model import convert
from drllm_jax.model.families import Spec
from drllm_jax.model.source import GATES_PREFIX, INDEX_FILE, ROUTER_PREFIX, SINGLE_FILE, Source
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.storage import json_line

_LAYERS = "model.layers."
_SHARD_BYTES = 2**30
# As integers, token ids and counts survive PyTorch's `model.to(torch.bfloat16)`.
_INTEGERS = ("routes", "endings")


class Tensor(NamedTuple):
    nbytes: int
    read: Callable[[], np.ndarray]


def origins(route: Route) -> list[int]:
    """For each layer of the unrolled model, the base model's layer that it is."""
    return [layer for layer, count in enumerate(route) for _ in range(count)]


def of_model(source: Source, spec: Spec, plan: Plan) -> dict[str, Tensor]:
    """Layers are physically dropped or doubled, and gates multiplied in."""
    tensors = {}
    for name in convert.tensor_shapes(spec):
        stored = source.tensors[name]
        tensor = Tensor(math.prod(stored.shape) * convert.DTYPES[stored.dtype].itemsize, _reader(source, name))
        if not name.startswith(_LAYERS):
            tensors[name] = tensor
            continue
        number, rest = name.removeprefix(_LAYERS).split(".", 1)
        layer = int(number)
        for part, outlet in enumerate(spec.outlets(layer)):
            if plan.scales is not None and _is_last_map(rest, outlet):
                # Rounding the product to 16 bits again would change tokens.
                read = functools.partial(_folded, spec, tensor, plan.scales[layer, part])
                tensor = Tensor(4 * math.prod(stored.shape), read)
        tensors |= {f"{_LAYERS}{new}.{rest}": tensor for new, old in enumerate(origins(plan.route)) if old == layer}
    return tensors


def of_policy(policy: Policy) -> dict[str, Tensor]:
    """Routers are named layer by layer, as the paper's authors name theirs."""
    arrays = policy.arrays()
    if policy.gates:
        named = {GATES_PREFIX + key: a.astype(np.int64) if key in _INTEGERS else a for key, a in arrays.items()}
    else:
        named = {f"{ROUTER_PREFIX}{layer}.{key}": part for key, a in arrays.items() for layer, part in enumerate(a)}
    return {name: Tensor(array.nbytes, array.copy) for name, array in named.items()}


def policy_arrays(source: Source, layers: int) -> dict[str, np.ndarray]:
    """Undoes `of_policy`. An array that some layer's router lacks is left out."""
    arrays: dict[str, np.ndarray] = {}
    by_layer: dict[str, dict[int, np.ndarray]] = {}
    for name, stored in source.all_tensors.items():
        if name.startswith(GATES_PREFIX):
            arrays[name.removeprefix(GATES_PREFIX)] = stored.open()[:]
        elif name.startswith(ROUTER_PREFIX):
            layer, key = name.removeprefix(ROUTER_PREFIX).split(".", 1)
            by_layer.setdefault(key, {})[int(layer)] = stored.open()[:]
    for key, parts in by_layer.items():
        if parts.keys() == set(range(layers)):
            arrays[key] = np.stack([parts[layer] for layer in range(layers)])
    return {key: array.astype(np.float32) for key, array in arrays.items()}


def files(tensors: dict[str, Tensor]) -> Files:
    def save(names: list[str]) -> bytes:
        # safetensors writes an array's memory as it lies, whatever its strides.
        arrays = {name: np.ascontiguousarray(tensors[name].read()) for name in names}
        return safetensors.numpy.save(arrays, metadata={"format": "pt"})

    names, sizes = list(tensors), [tensor.nbytes for tensor in tensors.values()]
    parts = [names[part] for part in buckets.groups(sizes, _SHARD_BYTES)]
    if len(parts) == 1:
        return {SINGLE_FILE: functools.partial(save, names)}
    shards = {f"model-{number:05}-of-{len(parts):05}.safetensors": part for number, part in enumerate(parts, 1)}
    places = {name: file for file, part in shards.items() for name in part}
    index = {"metadata": {"total_size": sum(sizes)}, "weight_map": places}
    shard_files: Files = {file: functools.partial(save, part) for file, part in shards.items()}
    return shard_files | {INDEX_FILE: lambda: json_line(index)}


def _reader(source: Source, name: str) -> Callable[[], np.ndarray]:
    return lambda: source.tensors[name].open()[:]


def _is_last_map(name: str, outlet: str) -> bool:
    """An outlet is a linear map or a norm, or else an MLP that ends in one `down_proj`, or in one for each expert."""
    module = name.rpartition(".")[0]
    return module == outlet or (module.startswith(f"{outlet}.") and module.endswith(".down_proj"))


def _folded(spec: Spec, tensor: Tensor, gate: np.ndarray) -> np.ndarray:
    return spec.fold(tensor.read().astype(np.float32), gate.astype(np.float32))
