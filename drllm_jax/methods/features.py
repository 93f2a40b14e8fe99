"""Router inputs. Under teacher forcing they are constants, so they are pooled once and stored."""

import functools
import io
import pathlib
import sys
import tempfile
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from drllm_jax import buckets
from drllm_jax.engine.core import Engine
from drllm_jax.model import backend
from drllm_jax.routes import Route
from drllm_jax.routing import pooling
from drllm_jax.storage import Folder
from drllm_jax.store.chunks import Chunk, Store
from drllm_jax.store.keys import code_digest
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tokenizer import Tokens

# Each mapped file takes a descriptor, of which some systems allow 256.
_OPEN_FILES = 64


def pool(
    engine: Engine, prompts: Sequence[Tokens], routes: Sequence[Route], *, windows: int | None, layers: int
) -> np.ndarray:
    """What enters the first `layers` layers.

    That is [prompts, layers, windows, width] of the paper's windows, or [prompts, layers, 2 * width] summaries.
    """
    width = engine.width
    features = np.zeros((len(prompts), layers, *((windows, width) if windows else (2 * width,))), np.float32)
    # Every layer's states are alive at once.
    budget = min(backend.current().tile, engine.working_bytes // (8 * width * engine.num_layers))
    for rows, size, length in buckets.by_length(list(map(len, prompts)), budget):
        tokens, mask = engine.put(buckets.padded_rows([prompts[row] for row in rows], size, length))
        counts = buckets.padded(np.array([routes[row] for row in rows]), size)
        counts[:, layers - 1 :] = 0  # nothing reads what these layers compute
        entering = engine.model(tokens, mask, counts, logits=False, hidden_states=True).hidden_states
        assert entering
        positions = np.broadcast_to(np.arange(length), mask.shape)
        pooled = [pooling.pool(states, tokens, positions, mask, windows or 1) for states in entering[:layers]]
        parts = jax.device_get([one.windows if windows else one.summary for one in pooled])
        features[rows] = np.stack(parts, axis=1)[: len(rows)]
    return features


class Features:
    """Indexed like an array of [questions, layers, ...], but read from the stored chunks, which may not fit memory."""

    def __init__(self, folder: Folder, places: Sequence[tuple[str, int]]):
        """`places` has each question's file, and its row there."""
        self._folder, self._places = folder, places
        self._open = functools.lru_cache(_OPEN_FILES)(lambda file: np.load(self._local(file), mmap_mode="r"))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self._places), *self._open(self._places[0][0]).shape[1:])

    def __getitem__(self, index: tuple[np.ndarray | slice, int | slice]) -> np.ndarray:
        rows, layers = index
        places = [self._places[row] for row in np.arange(len(self._places))[rows]]
        found = np.empty((len(places), *self._open(self._places[0][0])[0, layers].shape), np.float32)
        for position, (file, row) in sorted(enumerate(places), key=lambda item: item[1]):
            found[position] = self._open(file)[row, layers]
        return found

    def _local(self, file: str) -> pathlib.Path:
        """From a bucket, only the host that fits the routers fetches the files."""
        if self._folder.is_local:
            return pathlib.Path(self._folder.path, file)
        copy = pathlib.Path(self._scratch.name, file.rpartition("/")[2])
        if not copy.exists():
            copy.write_bytes(self._folder.read(file))
        return copy

    @functools.cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory()


def load(
    store: Store, routes: Mapping[Question, Route], *, windows: int | None, embeddings_only: bool = False
) -> Features:
    """Each question's features along its route, in the order of `routes`. See `pool` for the shape."""
    layers, code = 1 if embeddings_only else store.replicas.spec.num_layers, code_digest(sys.modules[__name__])

    def work(engine: Engine, chunk: Chunk) -> bytes:
        prompts, followed = [question.prompt for question in chunk], [routes[question] for question in chunk]
        np.save(content := io.BytesIO(), pool(engine, prompts, followed, windows=windows, layers=layers))
        return content.getvalue()

    stored = store.compute(
        "features/*.npy",
        list(routes),
        work,
        inputs=lambda chunk: [code, windows, layers, [routes[question] for question in chunk]],
        title="pool features",
    )
    places = {question: (file, row) for chunk, file in stored for row, question in enumerate(chunk)}
    return Features(store.folder, [places[question] for question in routes])
