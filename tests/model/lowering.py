"""Lowers every program for TPU and CUDA at real shapes, and prints each one's size in bytes."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np

from drllm_jax.inference import forest, generation, scoring
from drllm_jax.inference.sampling import GREEDY
from drllm_jax.model import backend, convert, router, sharding
from drllm_jax.model.block import KV
from drllm_jax.model.cache import Cursor
from drllm_jax.model.spec import Spec
from drllm_jax.train import paper

FIELDS = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)
MODELS = {
    "Llama-3.2-1B": ("llama", 16, 2048, 8192, 32, 8, 64, 128256, True),
    "Llama-3.2-3B": ("llama", 28, 3072, 8192, 24, 8, 128, 128256, True),
    "Llama-3.1-8B": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "Qwen2.5-0.5B": ("qwen2", 24, 896, 4864, 14, 2, 64, 151936, True),
    "Qwen2.5-3B": ("qwen2", 36, 2048, 11008, 16, 2, 128, 151936, True),
    "Qwen2.5-7B": ("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
}
backend.current = lambda: backend.ACCELERATOR
(mesh,) = sharding.replica_meshes(1, 8)


def array(*shape, dtype=jnp.float32, name="residual"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding.sharding(name, shape, mesh))


def programs(spec):
    decoder = convert.build(
        spec, mesh, lambda _, shape, placed: jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=placed)
    )
    ints = functools.partial(array, dtype=jnp.int32)
    size, rows, layers = backend.ACCELERATOR.tile, 64, spec.num_layers
    _, tile, _ = next(forest.cut(np.arange(size, dtype=np.int32) % 128, (np.arange(size) // 128 + 1) * 128, size))
    context = array(tile.ancestors.shape[1], spec.kv_heads, spec.head_dim, dtype=jnp.bfloat16)
    slot = array(rows, spec.kv_heads, 256, spec.head_dim, dtype=jnp.bfloat16, name="cache")
    batch = generation.Rows(ints(rows, 1), Cursor(ints(rows), ints()), [ints(rows)] * layers, ints(rows))
    recipe = paper.Recipe()
    mlp = tuple(
        router.Linear(array(layers, out, into), array(layers, out)) for out, into in ((128, spec.width), (3, 128))
    )
    state = (mlp, jax.eval_shape(paper.optimiser(recipe, 100).init, mlp))
    labelled = paper.Batch(
        array(layers, 16, 8, spec.width), array(16, 8, dtype=bool), ints(16, layers), array(16, dtype=bool)
    )
    one_layer = jax.tree.map(lambda part: array(*part.shape[1:]), mlp)

    def route(policy, states, lengths):
        pooled = router.pool(states, lengths, 8)
        return router.decide(policy, pooled, pooled, lengths)

    return {
        "prefill": (forest.tile_pass, decoder.blocks[0], array(size, spec.width), tile, KV(context, context)),
        "rollout verdicts": (scoring.read_logits, decoder.vocabulary, array(512, spec.width), ints(512)),
        "routers": (route, router.Policy(one_layer, array(3), 1), array(rows, 128, spec.width), ints(rows)),
        "decode": (
            functools.partial(generation.step, sampling=GREEDY),
            decoder,
            batch,
            [(KV(slot, slot),) * 2] * layers,
        ),
        "train": (functools.partial(paper.train_step, recipe=recipe, steps=100), state, labelled, array(3)),
    }


sizes = {}
for name, shape in MODELS.items():
    for program, (function, *arguments) in programs(Spec.from_config(dict(zip(FIELDS, shape, strict=True)))).items():
        exported = jax.export.export(jax.jit(function), platforms=("tpu", "cuda"))(*arguments)
        sizes[f"{name} {program}"] = len(exported.mlir_module_serialized)
print(json.dumps(sizes))
