"""What a release has stored opens in every later one. The samples are never rewritten."""

import json
import pathlib
import shutil

import pytest

from drllm_jax import RoutedLM, pipeline, routes
from drllm_jax.errors import InputError
from drllm_jax.search import driver
from tests import planted, tiny

SAMPLES = sorted(pathlib.Path(__file__).parent.glob("v*/expected.json"))


@pytest.fixture(params=SAMPLES, ids=lambda path: path.parent.name)
def sample(request, tmp_path):
    """A run on a small random model, which its export also holds."""
    return shutil.copytree(request.param.parent, tmp_path / "sample")


def test_checkpoints_and_exports(sample):
    expected = json.loads((sample / "expected.json").read_text())
    opened = {
        name: RoutedLM.from_run(sample / "run", routers=name, base=sample / "run/export") for name in expected["routes"]
    }
    for name, lm in [*opened.items(), ("routed", RoutedLM.from_pretrained(sample / "run/export", dtype="float32"))]:
        assert list(map(routes.to_digits, lm.route(expected["prompts"]))) == expected["routes"][name]
    assert opened["routed"].score(expected["prompts"], [" sun"] * 8) == pytest.approx(expected["scores"], abs=1e-3)


def test_labels_train_again_without_a_search(sample, monkeypatch):
    monkeypatch.setattr(driver, "search_chunk", lambda *_: pytest.fail("searched again"))
    model = shutil.copytree(sample / "run/export", sample / "model")
    config = planted.config(str(model), str(sample / "questions.jsonl"), routing__ship="value")
    pipeline.execute(config, str(sample / "run"), ["search", "train"])
    assert len(RoutedLM.from_run(sample / "run").route(["red cat"])[0]) == tiny.LAYERS


def test_a_later_version_is_refused(sample):
    file = sample / "run/routers/selection.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        RoutedLM.from_run(sample / "run")
