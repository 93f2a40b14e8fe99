"""Every choice that depends on the kind of device."""

import dataclasses
import functools
import os
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from drllm_jax.errors import InputError

# Up to here, a product on a CPU is bound by reading its weights.
_FEW_ROWS = 48
# From here on, a bfloat16 product on a CPU is faster with its weights on the left.
_SWAP_FROM_ROWS = 12
# The most slices that XLA fuses into one loop.
_FUSED_SLICES = 12
# From this many attention scores for one key head on, all heads' together overflow a CPU's caches.
_MANY_SCORES = 2**19


@dataclasses.dataclass(frozen=True)
class Backend:
    is_cpu: bool
    has_bfloat16: bool
    # Tokens in one prefill call. A CPU is fastest when a call's activations fit its caches.
    tile: int
    # An accelerator gets all layers of a decoding step as one program, and runs several steps before the
    # host reads them. A CPU dispatches cheaply and compiles slowly, so its layers share one small program.
    fuse_layers: bool
    burst: int
    max_rows: int
    one_core: bool = False


CPU = Backend(is_cpu=True, has_bfloat16=True, tile=512, fuse_layers=False, burst=1, max_rows=128)
ACCELERATOR = Backend(is_cpu=False, has_bfloat16=True, tile=8192, fuse_layers=True, burst=8, max_rows=1024)


@functools.cache
def current() -> Backend:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        info = pathlib.Path("/proc/cpuinfo")
        has_bfloat16 = info.exists() and "bf16" in info.read_text()
        return dataclasses.replace(CPU, has_bfloat16=has_bfloat16, one_core=psutil.cpu_count(logical=False) == 1)
    # NVIDIA has bfloat16 from compute capability 8 on; a T4 is 7.5.
    old = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    return dataclasses.replace(ACCELERATOR, has_bfloat16=not old)


def resolve_dtype(name: str) -> np.dtype:
    """`auto` is bfloat16 where the hardware has it. float16 is not offered: activations overflow it."""
    if name == "auto":
        name = "bfloat16" if current().has_bfloat16 else "float32"
    if name not in ("bfloat16", "float32"):
        raise InputError(f"dtype must be auto, bfloat16 or float32, not {name!r}")
    return jnp.dtype(name)


def cache_dtype(weights: np.dtype) -> np.dtype:
    """To write one bfloat16 column on a CPU, XLA widens the whole cache and narrows it again."""
    return np.dtype(np.float32) if current().is_cpu else weights


def attends_head_by_head(*, scores: int) -> bool:
    return current().is_cpu and scores >= _MANY_SCORES


def device_bytes() -> int:
    if current().is_cpu:
        return psutil.virtual_memory().total // jax.local_device_count()
    return jax.local_devices()[0].memory_stats()["bytes_limit"]


def working_bytes(weight_bytes: int) -> int:
    """Memory per device for hidden states and caches, with room left for XLA's temporaries."""
    return 2**30 if current().is_cpu else (device_bytes() - weight_bytes) // 2


def enable_compile_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", os.path.join(home, "drllm_jax"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def einsum(subscripts: str, a: Array, b: Array, *, dtype: DTypeLike | None = None) -> Array:
    """A product that accumulates in float32. It is formed in `b`'s type if the hardware has that type."""
    dtype = dtype or (b.dtype if current().has_bfloat16 else jnp.float32)
    # Accelerators would otherwise round float32 operands.
    precision = "highest" if dtype == jnp.float32 else None
    return jnp.einsum(
        subscripts, a.astype(dtype), b.astype(dtype), precision=precision, preferred_element_type=jnp.float32
    )


def linear(x: Float[Array, "*tokens in"], weight: Float[Array, "out in"]) -> Float[Array, "*tokens out"]:
    rows = x.reshape(-1, x.shape[-1])
    if not current().is_cpu or len(rows) > _FEW_ROWS:
        y = einsum("ti,oi->to", rows, weight)
    elif weight.dtype == jnp.float32 or (len(rows) >= _SWAP_FROM_ROWS and not current().has_bfloat16):
        # XLA repacks the right operand at every call, so the small one goes there. The barrier keeps it so.
        y = jax.lax.optimization_barrier(einsum("oi,ti->ot", weight, rows, dtype=weight.dtype)).T
    elif len(rows) == 1 and current().one_core and not current().has_bfloat16:
        # With two cores this loop still wins on SmolLM2-135M, but loses more to the padded product on 360M.
        y = _folded_product(rows[0], weight)
    else:
        # Widening the weights would cost more than the product. One bfloat16 row has no fast kernel.
        padded = jnp.pad(rows, ((0, max(2 - len(rows), 0)), (0, 0)))
        y = einsum("ti,oi->to", padded, weight, dtype=weight.dtype)[: len(rows)]
    return y.reshape(*x.shape[:-1], -1)


def _folded_product(x: Float[Array, " in"], weight: Float[Array, "out in"]) -> Float[Array, " out"]:
    """A sum of slices is one vectorised loop, which widens the weights as it reads them. A reduction is not."""
    slices = max(count for count in range(1, _FUSED_SLICES + 1) if count == 1 or len(x) % (32 * count) == 0)
    parts = zip(jnp.split(weight, slices, axis=1), jnp.split(x, slices), strict=True)
    folded = functools.reduce(jnp.add, (columns.astype(jnp.float32) * values for columns, values in parts))
    return folded @ jnp.ones(len(x) // slices)
