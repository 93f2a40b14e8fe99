import dataclasses

import numpy as np
import pytest
import torch

from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods import pruning
from drllm_jax.model.source import Source
from drllm_jax.storage import Folder
from drllm_jax.store.chunks import Store
from tests import tiny
from tests.evaluate import made


def test_routes():
    assert pruning.shortgpt(np.array([0.9, 0.1, 0.3, 0.2]), 2) == (1, 0, 1, 0)
    assert pruning.early_exit(4, 1) == (1, 1, 1, 0) and pruning.early_exit(4, 0) == (1, 1, 1, 1)


@pytest.mark.parametrize("is_text", [False, True])
def test_block_influence_is_that_of_transformers_states(model, tmp_path, is_text):
    rows = list(map(tuple, tiny.random_prompts([3, 9, 14])))
    if is_text:
        pairs = zip(made.passages([1] * 3), rows, strict=True)
        questions = [dataclasses.replace(one, prompt=row[:1], continuations=(row[1:],)) for one, row in pairs]
    else:
        questions = [
            dataclasses.replace(one, prompt=row) for one, row in zip(made.labelled([0] * 3), rows, strict=True)
        ]
    stock, turns = tiny.stock(model), []
    for layer in stock.model.layers:
        layer.register_forward_hook(
            lambda _, old, new: turns.append((1 - torch.cosine_similarity(old[0], new, -1)).sum().item())
        )
    for row in rows:
        stock(torch.tensor([row]))
    store = Store(Folder(tmp_path), Replicas(Source(model), "float32"), 2)
    assert pruning.influence(store, questions) == pytest.approx(np.reshape(turns, (3, -1)).sum(0) / 26, abs=1e-5)
