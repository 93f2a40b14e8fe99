"""The decoder and its routed layer loop."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from drllm_jax.model import backend, memory
from drllm_jax.model.block import KV, Block, attend, rms_norm
from drllm_jax.model.cache import Cursor, LayerCache, write
from drllm_jax.model.sharding import constrain
from drllm_jax.model.spec import Spec
from drllm_jax.routes import EXECUTE, REPEAT

# From this many rows on, a repeat that few of them need runs on those rows alone.
_COMPACT_FROM_ROWS = 8


class Vocabulary(nnx.Module):
    """The two ends of the model: tokens to states, and states to logits."""

    def __init__(self, spec: Spec, mesh: Mesh, weights: dict[str, Array]):
        self.spec, self.mesh = spec, mesh
        self.weights = nnx.Param(weights)

    @jax.jit
    def embed(self, tokens: Int[Array, "*tokens"]) -> Float[Array, "*tokens width"]:
        return constrain("residual", self.weights["embedding"][tokens].astype(jnp.float32), self.mesh)

    @jax.named_scope("logits")
    def logits(self, x: Float[Array, "*tokens width"]) -> Float[Array, "*tokens vocab"]:
        head = self.weights["embedding" if self.spec.tied else "head"]
        normed = rms_norm(x, self.weights["norm"], self.spec.norm_eps)
        return constrain("logits", backend.linear(normed, head), self.mesh)


@functools.partial(jax.jit, donate_argnames="cache")
def routed_layer(
    block: Block,
    x: Float[Array, "rows tokens width"],
    counts: Int[Array, " rows"],
    cache: LayerCache,
    cursor: Cursor,
) -> tuple[Float[Array, "rows tokens width"], LayerCache]:
    """Skips, executes or repeats one layer, row by row.

    `lax.switch` saves work only on a scalar index, so it follows the batch's largest count, and rows that
    need less keep their state. Branches return new keys and values alone: a cache that they returned would
    be copied.
    """
    rows, tokens, _ = x.shape
    columns = jnp.arange(cache[0].keys.shape[2])
    visible = ((columns >= cursor.start[:, None]) & (columns < cursor.column))[:, None]
    positions = cursor.column - cursor.start[:, None] + jnp.arange(tokens)
    causal = jnp.tri(tokens, dtype=bool)[None]
    unused = jax.tree.map(lambda part: jnp.zeros_like(part[:, :, :tokens]), cache[0])
    few = rows // 4

    def run(x: Array, count: int, picked: Array | slice = slice(None)) -> tuple[Array, KV]:
        x, past = jax.tree.map(lambda part: part[picked], (x, cache[count - 1]))
        queries, own = block.project(x, positions[picked])
        own = KV(*(part.astype(past.keys.dtype) for part in own))
        y = block.finish(x, attend(queries, past, visible[picked], own, causal))
        return jnp.where(counts[picked, None, None] >= count, y, x), own

    def skip() -> tuple[Array, LayerCache]:
        return x, (unused, unused)

    def execute() -> tuple[Array, LayerCache]:
        y, first = run(x, EXECUTE)
        return y, (first, unused)

    def repeat() -> tuple[Array, LayerCache]:
        y, first = run(x, EXECUTE)
        if rows < _COMPACT_FROM_ROWS:
            y, second = run(y, REPEAT)
        else:
            crowded = jnp.sum(counts == REPEAT) > few
            y, second = jax.lax.cond(crowded, lambda: run(y, REPEAT), lambda: repeat_few(y))
        return y, (first, second)

    def repeat_few(y: Array) -> tuple[Array, KV]:
        picked = jax.lax.top_k(counts, few)[1]
        return jax.tree.map(lambda full, part: full.at[picked].set(part), (y, unused), run(y, REPEAT, picked))

    x, new = jax.lax.switch(counts.max(), (skip, execute, repeat))
    return constrain("residual", x, block.mesh), write(cache, new, cursor.column, block.mesh)


class Decoder(nnx.Module):
    """A frozen Llama, Qwen2 or Qwen3 on one replica's devices."""

    def __init__(self, vocabulary: Vocabulary, blocks: Sequence[Block]):
        self.spec, self.mesh = vocabulary.spec, vocabulary.mesh
        self.vocabulary = vocabulary
        self.blocks = nnx.List(blocks)

    def __call__(
        self,
        tokens: Int[Array, "rows tokens"],
        counts: Sequence[Int[Array, " rows"]],
        caches: Sequence[LayerCache],
        cursor: Cursor,
    ) -> tuple[Float[Array, "rows tokens width"], list[LayerCache]]:
        """Continues each row under its route, which is data: `counts` holds one array for each layer."""
        x = self.vocabulary.embed(tokens)
        written = []
        # A list of blocks and no scan: scanning stacked weights copies them at every step.
        for block, layer_counts, cache in zip(self.blocks, counts, caches, strict=True):
            x, cache = routed_layer(block, x, layer_counts, cache, cursor)
            written.append(cache)
        return x, written

    @property
    def dtype(self) -> np.dtype:
        return self.vocabulary.weights["embedding"].dtype

    @property
    def working_bytes(self) -> int:
        return backend.working_bytes(memory.weight_bytes(self.spec, self.dtype, self.mesh.size))
