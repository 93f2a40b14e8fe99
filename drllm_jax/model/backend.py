"""Every choice that depends on the kind of device."""

import dataclasses
import functools
import os
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental.xla_metadata import set_xla_metadata
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from drllm_jax.errors import InputError

# Up to here, a product on a CPU is bound by reading its weights.
_FEW_ROWS = 64
_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class Backend:
    is_cpu: bool
    has_bfloat16: bool
    # Tokens in one prefill call. A CPU is fastest when a call's activations fit its caches.
    tile: int
    # The fewest. On an accelerator, a call costs the host more time than this much padding does the device.
    least_tile: int
    # Attention scores that may exist at once.
    scores: int
    # What reading the weights adds to a decoding step, in tokens' worth of arithmetic.
    step_overhead: int
    # The most decoding steps that run before the host reads their tokens.
    burst: int
    max_rows: int
    has_cudnn: bool = False


CPU = Backend(
    is_cpu=True, has_bfloat16=False, tile=512, least_tile=32, scores=2**21, step_overhead=10, burst=1, max_rows=128
)
ACCELERATOR = Backend(
    is_cpu=False, has_bfloat16=True, tile=8192, least_tile=512, scores=2**27, step_overhead=200, burst=8, max_rows=1024
)


@functools.cache
def current() -> Backend:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        info = pathlib.Path("/proc/cpuinfo")
        has_bfloat16 = info.exists() and "bf16" in info.read_text()
        return dataclasses.replace(CPU, has_bfloat16=True, step_overhead=30) if has_bfloat16 else CPU
    # NVIDIA has bfloat16, and with it cuDNN's fused attention, from compute capability 8 on; a T4 is 7.5.
    old = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    is_nvidia = device.client.platform_version.lower().count("cuda") > 0
    return dataclasses.replace(ACCELERATOR, has_bfloat16=not old, has_cudnn=is_nvidia and not old)


def resolve_dtype(name: str) -> np.dtype:
    """`auto` is bfloat16 where the hardware has it. float16 is not offered: activations overflow it."""
    if name == "auto":
        name = "bfloat16" if current().has_bfloat16 else "float32"
    if name not in ("bfloat16", "float32"):
        raise InputError(f"dtype must be auto, bfloat16 or float32, not {name!r}")
    return jnp.dtype(name)


def cache_dtype(dtype: np.dtype) -> np.dtype:
    """To write one bfloat16 column on a CPU, XLA widens the whole cache and narrows it again."""
    return np.dtype(np.float32) if current().is_cpu else dtype


def device_bytes() -> int:
    """What JAX may allocate on one device. On a GPU that is its pool, and not the whole card."""
    if current().is_cpu:
        return psutil.virtual_memory().total // jax.local_device_count()
    # Allocators other than the default one report nothing. No GPU or TPU that this suits has less than a T4.
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 14 * _GIB)


def working_bytes(weight_bytes: int) -> int:
    """Memory per device for hidden states and caches, with room left for XLA's temporaries."""
    free = max(device_bytes() - weight_bytes, 0) // 2
    return min(free, 2 * _GIB) if current().is_cpu else free


def cache_folder() -> pathlib.Path:
    return pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache") / "drllm_jax"


def enable_compile_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def unfused(function: Callable[..., Any], *arrays: Array) -> Any:
    """Computes each result once. On a CPU, XLA would do so again for every element that it is broadcast to."""
    if not current().is_cpu:
        return function(*arrays)
    with set_xla_metadata(inlineable="false"):
        return jax.jit(function)(*arrays)


def einsum(subscripts: str, a: Array, b: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """A product that accumulates in float32. It is formed in `dtype` if the hardware has that type."""
    if dtype == jnp.bfloat16 and current().has_bfloat16:
        return _narrow_einsum(subscripts, a, b)
    # Accelerators would otherwise round float32 operands.
    return jnp.einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32), precision="highest")


def linear(x: Float[Array, "*tokens in"], weight: Float[Array, "out in"], dtype: DTypeLike) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    if not current().is_cpu or len(rows) > _FEW_ROWS:
        y = einsum("ti,oi->to", rows, weight, dtype)
    elif dtype == jnp.float32:
        # XLA repacks the right operand at every call, so the small one goes there. The barrier keeps it so.
        y = jax.lax.optimization_barrier(einsum("oi,ti->ot", weight, rows)).T
    else:
        # Widening the weights would cost more than the product, whose fast kernel needs at least two rows.
        y = _narrow_einsum("ti,oi->to", jnp.tile(rows, (2, 1)) if len(rows) == 1 else rows, weight)[: len(rows)]
    return y.reshape(*x.shape[:-1], -1)


def _bfloat16_product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


# JAX's own rule would multiply a float32 cotangent by widened weights, at a fraction of the speed.
_narrow_einsum = jax.custom_vjp(_bfloat16_product, nondiff_argnums=(0,))


def _narrow_forward(subscripts: str, a: Any, b: Any) -> tuple[Array, Any]:
    # An operand is kept only if the other one needs a gradient. An empty array remembers that one's type.
    kept = [(other.value, jnp.zeros(0, one.value.dtype)) if one.perturbed else None for one, other in ((a, b), (b, a))]
    return _bfloat16_product(subscripts, a.value, b.value), kept


def _narrow_backward(subscripts: str, kept: Any, cotangent: Array) -> tuple[Array | None, ...]:
    left, right, out = subscripts.replace("->", ",").split(",")
    rules = (f"{out},{right}->{left}", f"{out},{left}->{right}")
    return tuple(
        pair and _bfloat16_product(rule, cotangent, pair[0]).astype(pair[1].dtype)
        for rule, pair in zip(rules, kept, strict=True)
    )


_narrow_einsum.defvjp(_narrow_forward, _narrow_backward, symbolic_zeros=True)
