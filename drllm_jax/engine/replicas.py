"""A model's replicas on this host, and spreading work over them."""

import concurrent.futures
import functools
import queue
from collections.abc import Callable, Sequence

from jax.sharding import Mesh

from drllm_jax.engine.core import Engine
from drllm_jax.model import backend, convert, families, fingerprint, memory, sharding
from drllm_jax.model.source import Source
from drllm_jax.tasks.tokenizer import Tokenizer


class Replicas:
    """Creating one reads only `config.json`. The tokeniser and the weights load when first used."""

    def __init__(self, source: Source, dtype: str, data: int = 0, model: int = 0):
        self.source, self.dtype = source, backend.resolve_dtype(dtype)
        self.spec = families.spec_of(source.base_config)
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
        return Tokenizer(self.source.folder, self.source.stop_tokens, self.spec.vocab)

    def check(self) -> None:
        """Finds whatever would make loading fail. Every interface comes through here."""
        self.require_devices()
        _ = self.tokenizer
        convert.check_tensors(self.source, self.spec)

    @functools.cached_property
    def fingerprint(self) -> str:
        self.check()
        return fingerprint.of(self.source, self.spec)

    @functools.cached_property
    def engines(self) -> list[Engine]:
        self.check()
        backend.enable_compile_cache()
        widen = self.layout.storage == self.dtype
        models = (convert.load(self.source, self.spec, self.dtype, mesh, widen=widen) for mesh in self.meshes)
        return [Engine(model, self.layout.weight_bytes) for model in models]

    def unload(self) -> None:
        """Frees the devices. The weights load again when next used."""
        vars(self).pop("engines", None)

    def map[Item, Result](self, function: Callable[[Engine, Item], Result], items: Sequence[Item]) -> list[Result]:
        """Each replica takes the next item as soon as it is free."""
        if len(items) < 2 or len(self.engines) == 1:
            return [function(self.engines[0], item) for item in items]
        free: queue.SimpleQueue[Engine] = queue.SimpleQueue()
        for engine in self.engines:
            free.put(engine)

        def run(item: Item) -> Result:
            engine = free.get()
            try:
                return function(engine, item)
            finally:
                free.put(engine)

        with concurrent.futures.ThreadPoolExecutor(len(self.engines)) as threads:
            return list(threads.map(run, items))

    def split[Item, Result](
        self, function: Callable[[Engine, Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Gives each replica an equal share of one batch."""
        size = max(-(-len(items) // len(self.meshes)), 1)
        shares = [items[start : start + size] for start in range(0, len(items), size)]
        return [result for share in self.map(function, shares) for result in share]
