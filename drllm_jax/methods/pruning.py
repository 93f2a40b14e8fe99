"""Two ways to drop layers without training: ShortGPT (Men et al. 2024), and early exit."""

import itertools
import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from drllm_jax import buckets, routes
from drllm_jax.engine.core import Engine
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan
from drllm_jax.statistics import spread
from drllm_jax.storage import json_line
from drllm_jax.store.chunks import Chunk, Store
from drllm_jax.store.keys import code_digest
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokens

_SAMPLE = 64
# Every layer's states are held at once, so batches are small and passages are cut.
_BATCH_TOKENS, _PASSAGE_TOKENS = 1024, 128


def early_exit(layers: int, drop: int) -> Route:
    return routes.edited(routes.dense(layers), range(layers - drop, layers), routes.SKIP)


def shortgpt(influence: np.ndarray, drop: int) -> Route:
    """Drops the layers that change their input least."""
    least = np.argsort(influence, kind="stable")[:drop]
    return routes.edited(routes.dense(len(influence)), least.tolist(), routes.SKIP)


def plans(influence: np.ndarray, drop: int) -> dict[str, Plan]:
    return {"shortgpt": Plan(shortgpt(influence, drop)), "early_exit": Plan(early_exit(len(influence), drop))}


def influence(store: Store, questions: Sequence[Question]) -> np.ndarray:
    """Per layer, one minus the cosine between a token's states before and after it, averaged over an even sample."""
    sample = spread(questions, _SAMPLE)

    def work(engine: Engine, chunk: Chunk) -> bytes:
        rows, sums = list(map(_tokens, chunk)), np.zeros(engine.num_layers)
        for indices, size, width in buckets.by_length(list(map(len, rows)), _BATCH_TOKENS):
            tokens, mask = engine.put(buckets.padded_rows([rows[index] for index in indices], size, width))
            states = engine.model(tokens, mask, logits=False, hidden_states=True).hidden_states
            sums += jax.device_get([_turn(old, new, mask) for old, new in itertools.pairwise(states or ())])
        return json_line(sums.tolist())

    version = code_digest(sys.modules[__name__])
    stored = store.compute("trials/*.json", sample, work, inputs=lambda _: version, title="block influence")
    total = np.sum([store.folder.read_json(file) for _, file in stored], axis=0)
    return total / sum(len(_tokens(question)) for question in sample)


def _tokens(question: Question) -> Tokens:
    return question.prompt + (question.continuations[0][:_PASSAGE_TOKENS] if question.style.kind == "text" else ())


@jax.jit
def _turn(
    old: Float[Array, "rows tokens width"], new: Float[Array, "rows tokens width"], mask: Bool[Array, "rows tokens"]
) -> Float[Array, ""]:
    norms = jnp.linalg.norm(old, axis=-1) * jnp.linalg.norm(new, axis=-1)
    return jnp.sum(1 - jnp.sum(old * new, axis=-1) / jnp.maximum(norms, 1e-12), where=mask)
