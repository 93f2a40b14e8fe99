"""A model's replicas on this host, and spreading work over them."""

import concurrent.futures
import functools
import math
import queue
from collections.abc import Callable, Sequence
from typing import TypeVar

from jax.sharding import Mesh

from drllm_jax.model import backend, convert, memory, sharding
from drllm_jax.model.decoder import Decoder
from drllm_jax.model.source import Source
from drllm_jax.model.spec import Spec
from drllm_jax.storage import digest
from drllm_jax.tasks.prompts import Tokenizer

Item = TypeVar("Item")
Result = TypeVar("Result")


class Replicas:
    """Creating one reads only `config.json`. The tokeniser and the weights load when first used."""

    def __init__(self, source: Source, dtype: str, data: int = 0, model: int = 0):
        self.source, self.dtype = source, backend.resolve_dtype(dtype)
        self.spec = Spec.from_config(source.base_config)
        self.layout = memory.plan(self.spec, self.dtype, data, model)

    @functools.cached_property
    def meshes(self) -> list[Mesh]:
        return sharding.replica_meshes(self.layout.data, self.layout.model)

    def require_devices(self) -> None:
        """Fails unless the mesh exists here and the weights fit it."""
        _ = self.meshes
        self.layout.require_fit()

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.source.folder, self.source.stop_tokens)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Identifies the base model. It also finds whatever would make loading fail."""
        self.require_devices()
        convert.check_tensors(self.source, self.spec)
        # A config that changes the computation makes another model too.
        return digest(self.source.fingerprint(), _computation(self.spec))

    @functools.cached_property
    def decoders(self) -> list[Decoder]:
        _ = self.fingerprint
        backend.enable_compile_cache()
        return [convert.load(self.source, self.spec, self.dtype, mesh) for mesh in self.meshes]

    def map(self, function: Callable[[Decoder, Item], Result], items: Sequence[Item]) -> list[Result]:
        """Each replica takes the next item as soon as it is free."""
        if len(items) < 2 or len(self.decoders) == 1:
            return [function(self.decoders[0], item) for item in items]
        free: queue.SimpleQueue[Decoder] = queue.SimpleQueue()
        for decoder in self.decoders:
            free.put(decoder)

        def run(item: Item) -> Result:
            decoder = free.get()
            try:
                return function(decoder, item)
            finally:
                free.put(decoder)

        with concurrent.futures.ThreadPoolExecutor(len(self.decoders)) as threads:
            return list(threads.map(run, items))

    def split(self, function: Callable[[Decoder, Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        """Gives each replica an equal share of one batch."""
        size = max(-(-len(items) // len(self.meshes)), 1)
        shares = [items[start : start + size] for start in range(0, len(items), size)]
        return [result for share in self.map(function, shares) for result in share]


def _computation(spec: Spec) -> list[object]:
    """What tensors do not show. It is part of stored fingerprints, and rounded to be alike on all machines."""
    rope = [f"{value:.2f}" for value in (sum(map(math.log, spec.rope.frequencies)), spec.rope.amplitude)]
    return [spec.family, spec.heads, spec.kv_heads, spec.norm_eps, rope]
