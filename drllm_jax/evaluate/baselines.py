"""What routing has to beat: its own routes shuffled, ShortGPT, and early exit."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from drllm_jax import routes
from drllm_jax.inference.wave import Request, waves
from drllm_jax.model.decoder import Decoder
from drllm_jax.routes import Route
from drllm_jax.search.store import Chunk, Store
from drllm_jax.storage import json_line
from drllm_jax.tasks.prompts import Question


def shuffled(questions: Sequence[Question], chosen: Sequence[Route], seed: int) -> dict[Question, Route]:
    """The same routes on other questions of the task. What they still gain is not due to the routers."""
    rng = np.random.default_rng(seed)
    result: dict[Question, Route] = {}
    for task in dict.fromkeys(question.task for question in questions):
        rows = [row for row, question in enumerate(questions) if question.task == task]
        result |= {questions[row]: chosen[other] for row, other in zip(rows, rng.permutation(rows), strict=True)}
    return result


def layers_to_drop(num_layers: int, mean_layers: float) -> int:
    return max(1, math.ceil(num_layers - mean_layers - 1e-9))


def early_exit(num_layers: int, drop: int) -> Route:
    return routes.edited(routes.dense(num_layers), range(num_layers - drop, num_layers), routes.SKIP)


def shortgpt(influence: np.ndarray, drop: int) -> Route:
    """Men et al. 2024: drops the layers that change their input least."""
    return routes.edited(routes.dense(len(influence)), np.argsort(influence)[:drop].tolist(), routes.SKIP)


def block_influence(store: Store, questions: Sequence[Question]) -> np.ndarray:
    """Per layer, one minus the cosine between a prompt token's states before and after it, averaged."""

    def work(decoder: Decoder, chunk: Chunk) -> bytes:
        dense = routes.dense(decoder.spec.num_layers)
        sums = np.zeros(len(dense))
        for indices, wave in waves(decoder, [Request(question.prompt, dense) for question in chunk]):
            batches = list(wave.prompt_batches(np.arange(len(indices))))
            before = [wave.states(wave.slots(entries)) for _, entries, _ in batches]
            for layer in range(len(dense)):
                wave.advance()
                after = [wave.states(wave.slots(entries)) for _, entries, _ in batches]
                for (rows, _, lengths), old, new in zip(batches, before, after, strict=True):
                    sums[layer] += np.asarray(_turn(old, new, lengths))[: len(rows)].sum()
                before = after
        return json_line(sums.tolist())

    stored = store.compute("trials/*.json", questions, work, inputs=lambda _: "influence", title="block influence")
    total = np.sum([store.folder.read_json(file) for _, file in stored], axis=0)
    return total / sum(len(question.prompt) for question in questions)


@jax.jit
def _turn(
    old: Float[Array, "rows tokens width"],
    new: Float[Array, "rows tokens width"],
    lengths: Int[Array, " rows"],
) -> Float[Array, " rows"]:
    norms = jnp.linalg.norm(old, axis=-1) * jnp.linalg.norm(new, axis=-1)
    cosine = jnp.sum(old * new, axis=-1) / jnp.maximum(norms, 1e-12)
    return jnp.sum(1 - cosine, axis=1, where=jnp.arange(old.shape[1]) < lengths[:, None])
