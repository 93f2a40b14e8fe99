"""Runs the product's host code against programs that are compiled but never executed, and counts what it does.

Every array on the device is replaced by its shape. So a model of any size fits, and nothing is timed.
"""

import collections
import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.sharding import NamedSharding, PartitionSpec

from drllm_jax.engine import workspace
from drllm_jax.model import backend, sharding
from drllm_jax.model.layers import Vocabulary

_JITTED = type(jax.jit(lambda: None))


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    layers: int  # whose weights it reads
    lines: int  # of StableHLO
    conditionals: int  # on a GPU, each waits for the host
    temporary_bytes: int  # these two are XLA's own analysis
    reused_bytes: int  # of outputs that overwrite an input


@dataclasses.dataclass
class Counts:
    programs: dict[Any, Program] = dataclasses.field(default_factory=dict)  # all that were called
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    waits: int = 0  # times that the host read a result after having queued more work
    # The most that is held at once beside the weights: arrays alone, and with a program's temporaries.
    array_bytes: int = 0
    peak_bytes: int = 0


class Device:
    def __init__(self) -> None:
        self.counts, self.live_bytes, self.is_busy = Counts(), 0, False
        self.layer_of: dict[int, int] = {}  # by the id of a weight
        self._compiled: dict[Any, Program] = {}
        self._placement = NamedSharding(sharding.replica_meshes(1, 1)[0], PartitionSpec())

    @contextlib.contextmanager
    def installed(self, memory: int) -> Iterator[None]:
        """The product then sees an accelerator that has `memory` bytes, and hands it every jitted function."""
        jit = jax.jit
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(backend, "current", lambda: backend.ACCELERATOR))
            stack.enter_context(mock.patch.object(backend, "device_bytes", lambda: memory))
            stack.enter_context(mock.patch.object(jax, "jit", lambda *a, **k: self._counted(jit(*a, **k))))
            # The plain forward pass does only this outside a program.
            embed = self._counted(jit(Vocabulary.embed))
            stack.enter_context(mock.patch.object(Vocabulary, "embed", lambda *arguments: embed(*arguments)))
            for module in [module for name, module in sys.modules.items() if name.startswith("drllm_jax.")]:
                for name, value in vars(module).items():
                    if isinstance(value, _JITTED):
                        stack.enter_context(mock.patch.object(module, name, self._counted(value)))
                    elif module is workspace and hasattr(value, "cache_clear"):  # it may hold a jitted function
                        value.cache_clear()
                        stack.callback(value.cache_clear)
            yield

    def _counted(self, function: Any) -> Callable[..., Any]:
        return functools.partial(self._call, function)

    def _call(self, function: Any, *arguments: Any, **options: Any) -> Any:
        leaves, tree = jax.tree.flatten((arguments, options))
        if get_opaque_trace_state() != _OUTSIDE:  # within another program
            return function(*arguments, **options)
        shapes, named = tree.unflatten([leaf.struct if isinstance(leaf, Shaped) else leaf for leaf in leaves])
        traced = function.trace(*shapes, **named)
        key, name = traced.jaxpr, function.__name__
        if key not in self._compiled:
            lowered = traced.lower()
            text, memory = lowered.as_text(), lowered.compile().memory_analysis()
            conditionals = text.count("stablehlo.case") + text.count("stablehlo.if")
            sizes = (memory.temp_size_in_bytes, memory.alias_size_in_bytes)
            layers = {self.layer_of[id(leaf)] for leaf in leaves if id(leaf) in self.layer_of}
            self._compiled[key] = Program(name, len(layers), text.count("\n"), conditionals, *sizes)
        program = self.counts.programs[key] = self._compiled[key]
        self.counts.calls[name] += 1
        results = jax.tree.map(
            lambda out: Shaped(self, jax.ShapeDtypeStruct(out.shape, out.dtype, sharding=self._placement)),
            traced.out_info,
        )
        held, self.is_busy = self.live_bytes - program.reused_bytes, True
        self.counts.array_bytes = max(self.counts.array_bytes, held)
        self.counts.peak_bytes = max(self.counts.peak_bytes, held + program.temporary_bytes)
        return results


class Shaped:
    """An array on the device. To the host it is all ones: a token that ends no reply, and the route that executes."""

    def __init__(self, device: Device, struct: jax.ShapeDtypeStruct):
        self._device, self.struct, self.shape, self.dtype = device, struct, struct.shape, struct.dtype
        self._bytes = math.prod(self.shape) * self.dtype.itemsize
        device.live_bytes += self._bytes

    def __del__(self) -> None:
        self._device.live_bytes -= self._bytes

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self._device.counts.waits += self._device.is_busy
        self._device.is_busy = False
        return np.ones(self.shape, dtype or self.dtype)


_OUTSIDE = get_opaque_trace_state()
