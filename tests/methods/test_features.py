import numpy as np
import pytest
import torch

from drllm_jax.methods import features
from drllm_jax.runs.run import Run
from drllm_jax.storage import Folder
from drllm_jax.store.chunks import Store
from tests import planted, tiny


def test_features_follow_each_prompts_own_route(engine, stocks):
    prompts, routes = tiny.random_prompts([17, 20]), [(2, 0, 1, 1), (1, 1, 1, 1)]
    windows, summaries = (features.pool(engine, prompts, routes, windows=count, layers=4) for count in (8, None))
    for row, entering in enumerate([[0, 2, 2, 3], [0, 1, 2, 3]]):
        with torch.no_grad():
            reference = tiny.unrolled(stocks("llama"), routes[row])
            states = reference(torch.tensor([prompts[row]]), output_hidden_states=True).hidden_states
        for layer, index in enumerate(entering):
            own = states[index][0]
            np.testing.assert_allclose(windows[row, layer], own[:16].reshape(8, 2, -1).mean(1), atol=1e-3)
            np.testing.assert_allclose(summaries[row, layer], torch.cat([own[-1], own[1:].mean(0)]), atol=1e-3)


@pytest.mark.parametrize("where", ["{}", "memory://{}"])
def test_stored_features_are_read_in_the_order_asked(model, data, tmp_path, where):
    run = Run(planted.config(model, data), str(tmp_path))
    questions, route = run.train[:10], (1, 0, 1, 1)
    store = Store(Folder(where.format(tmp_path)), run.replicas, 4)
    stored = features.load(store, dict.fromkeys(questions, route), windows=None)
    prompts = [question.prompt for question in questions]
    expected = features.pool(run.replicas.engines[0], prompts, [route] * 10, windows=None, layers=4)
    rows = np.array([7, 0, 7, 3])
    assert stored.shape == expected.shape
    np.testing.assert_allclose(stored[:, 2], expected[:, 2], atol=1e-4)
    np.testing.assert_allclose(stored[rows, :], expected[rows], atol=1e-4)
