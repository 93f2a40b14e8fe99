"""Router inputs. Under teacher forcing they are constants, so they are pooled once and stored."""

import math
import tempfile
from collections.abc import Sequence

import jax
import numpy as np
import safetensors.numpy

from drllm_jax.inference.wave import Request, waves
from drllm_jax.model.decoder import Decoder
from drllm_jax.routes import Route
from drllm_jax.search.store import Chunk, Store
from drllm_jax.tasks.prompts import Question

# Larger feature arrays live in a temporary file.
_IN_MEMORY_BYTES = 2**28


def pool(decoder: Decoder, requests: Sequence[Request], windows: int | None, layers: int) -> np.ndarray:
    """[layers, requests, windows, width] of the paper's windows, or [layers, requests, 2 * width] summaries."""
    width = decoder.spec.width
    features = np.zeros((layers, len(requests), *((windows, width) if windows else (2 * width,))), np.float32)
    for indices, wave in waves(decoder, requests):
        for layer in range(layers):
            if layer:
                wave.advance()
            for batch, entries, lengths in wave.prompt_batches(np.arange(len(indices))):
                pooled = wave.pool(entries, lengths, windows or 1)
                part = jax.device_get(pooled.windows if windows else pooled.summary)
                features[layer, np.array(indices)[batch]] = part[: len(batch)]
    return features


def load(
    store: Store, routes: dict[Question, Route], *, windows: int | None, embeddings_only: bool = False
) -> np.ndarray:
    """Each question's features along its route, in the order of `routes`. See `pool` for the shape."""
    layers = 1 if embeddings_only else store.replicas.spec.num_layers

    def work(decoder: Decoder, chunk: Chunk) -> bytes:
        requests = [Request(question.prompt, routes[question]) for question in chunk]
        return safetensors.numpy.save({"features": pool(decoder, requests, windows, layers)})

    stored = store.compute(
        "features/*.safetensors",
        list(routes),
        work,
        inputs=lambda chunk: [windows, layers, [routes[question] for question in chunk]],
        title="pool features",
    )
    index = {question: row for row, question in enumerate(routes)}
    features = np.zeros(0, np.float32)
    for chunk, file in stored:
        part = safetensors.numpy.load(store.folder.read(file))["features"]
        if not features.size:
            features = _allocate((layers, len(routes), *part.shape[2:]))
        features[:, [index[question] for question in chunk]] = part
    return features


def _allocate(shape: tuple[int, ...]) -> np.ndarray:
    if 4 * math.prod(shape) <= _IN_MEMORY_BYTES:
        return np.zeros(shape, np.float32)
    with tempfile.TemporaryFile() as file:
        # Written out, so that a full disk is an OSError here and no bus error later.
        for _ in range(shape[0] * shape[1]):
            file.write(bytes(4 * math.prod(shape[2:])))
        return np.memmap(file, np.float32, "r+", shape=shape)
