import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from drllm_jax import config
from drllm_jax.methods import focal, paper
from drllm_jax.storage import Folder
from drllm_jax.store.checkpoints import Progress


def test_focal_loss():
    logits, labels = jnp.log(jnp.array([[[0.2, 0.5, 0.3], [0.1, 0.1, 0.8]]])), jnp.array([[0, 2]])
    expected = -(2 * 0.8**2 * np.log(0.2) + 0.5 * 0.2**2 * np.log(0.8)) / 2
    assert focal.focal_loss(logits, labels, weights=jnp.array([2, 1, 0.5]), gamma=2.0)[0] == pytest.approx(
        expected, rel=1e-5
    )


def test_class_weights_come_from_the_labels():
    raw = 0.001 / (1 - 0.999 ** np.array([1, 4, 1]))
    np.testing.assert_allclose(
        focal.class_weights(np.array([[0, 1, 1], [1, 1, 2]]), 0.999), raw / raw.mean(), rtol=1e-5
    )
    np.testing.assert_allclose(focal.class_weights(np.array([[0, 1]]), 0.999), [1, 1, 0])


def test_f1():
    scores = focal.f1_scores(np.array([0, 1, 1, 1]), np.array([0, 0, 1, 1]))
    assert scores == pytest.approx({"skip": 2 / 3, "execute": 0.8, "repeat": 0, "macro": (2 / 3 + 0.8) / 3})


def fit(folder, layers=2, **changes):
    """Layer 0 is skipped where a feature is positive. No label is a repeat."""
    rng = np.random.default_rng(0)
    windows = (rng.choice([-1, 1], size=(150, 1, 1, 6)) + 0.1 * rng.normal(size=(150, layers, 8, 6))).astype(np.float32)
    labels = np.stack([windows[:, 0, 0, 0] < 0, np.ones(150)], axis=1).astype(np.int32)
    defaults = {field.name: config.default().train[field.name] for field in dataclasses.fields(paper.Recipe)}
    recipe = paper.Recipe(**defaults | {"epochs": 8, "learning_rate": 0.02} | changes)
    data = paper.Labelled(windows, rng.integers(3, 20, 150), labels)
    return paper.fit(
        data, np.arange(100), np.arange(100, 150), recipe, seed=0, progress=Progress(Folder(folder), "paper")
    )


@pytest.mark.parametrize(
    "ablation", [{}, {"depth": 3, "hidden": 16, "gamma": 0.0, "embeddings_only": True, "layers": 1}]
)
def test_routers_learn_their_labels(tmp_path, ablation):
    fitted = fit(tmp_path, **ablation)
    assert len(fitted.policy.routers.mlp) == ablation.get("depth", 2)
    assert fitted.notes["trained"] == sum(weight.size + bias.size for weight, bias in fitted.policy.routers.mlp)
    assert (
        fitted.notes["f1"]["skip"] > 0.85 and fitted.notes["f1"]["macro"] > fitted.notes["always_execute_f1"]["macro"]
    )
    assert np.isfinite([entry["loss"] for entry in fitted.notes["history"]]).all()


def test_training_resumes_exactly(tmp_path, monkeypatch):
    whole, steps, step = fit(tmp_path / "whole"), [], paper.train_step

    def interrupted(*arguments):
        steps.append(1)
        if len(steps) == 17:
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(paper, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(paper, "train_step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "parts")
    monkeypatch.setattr(paper, "CHECKPOINT_SECONDS", 60)
    resumed = fit(tmp_path / "parts")
    assert len(steps) == 17 + 6 * 7
    assert resumed.notes == whole.notes
    jax.tree.map(np.testing.assert_array_equal, resumed.policy.routers.mlp, whole.policy.routers.mlp)
