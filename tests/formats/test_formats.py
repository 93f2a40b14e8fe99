"""What a release has stored opens in every later one. The samples are never rewritten."""

import copy
import json
import pathlib
import shutil

import pytest

from drllm_jax import RoutedLM, config, pipeline, routes
from drllm_jax.errors import InputError
from drllm_jax.runs import workdir
from drllm_jax.runs.run import Run
from drllm_jax.search import driver
from tests import tiny
from tests.store.test_chunks import CHANGES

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


def stored_config(sample):
    """The sample's own settings, for a model and questions that have moved since."""
    stored = json.loads((sample / "run/config.json").read_text())["config"]
    fields = config.flatten({name: stored[name] for name in stored.keys() - {"eval"}})
    model = shutil.copytree(sample / "run/export", sample / "model")
    result = config.default()
    result.update_from_flattened_dict(
        fields | {"model.name": str(model), "data.train": str(sample / "questions.jsonl")}
    )
    return result


def test_labels_train_again_without_a_search(sample, monkeypatch):
    monkeypatch.setattr(driver, "run", lambda *_: pytest.fail("searched again"))
    settings, labels = stored_config(sample), (sample / "run/search/labels.jsonl").read_bytes()
    settings.routing.methods = settings.routing.ship = "value"
    # The search stage redoes a search whose code has changed, but version 1 did not record its code.
    stages = ["train"] if (sample / "run/search/identity.json").exists() else ["search", "train"]
    for _ in range(2):
        pipeline.execute(settings, str(sample / "run"), stages)
    assert len(RoutedLM.from_run(sample / "run").route(["red cat"])[0]) == tiny.LAYERS
    assert (sample / "run/search/labels.jsonl").read_bytes() == labels


def test_a_selection_is_evaluated_and_exported_as_it_is(sample):
    expected, settings = json.loads((sample / "expected.json").read_text()), stored_config(sample)
    pipeline.execute(settings, str(sample / "run"), ["evaluate", "export"])
    results = json.loads((sample / "run/eval/results.json").read_text())["custom"]
    assert {"routed", "paper", "search_ceiling"} <= results.keys()
    for lm in (RoutedLM.from_run(sample / "run"), RoutedLM.from_pretrained(sample / "run/export", dtype="float32")):
        assert lm.score(expected["prompts"], [" sun"] * 8) == pytest.approx(expected["scores"], abs=1e-3)


def test_another_model_is_refused_and_changes_nothing(sample):
    settings, before = stored_config(sample), (sample / "run/config.json").read_bytes()
    CHANGES["settings"](sample / "model")
    with pytest.raises(InputError, match="another model"):
        RoutedLM.from_run(sample / "run", base=sample / "model")
    with pytest.raises(InputError, match="other settings: model"):
        pipeline.execute(settings, str(sample / "run"))
    assert (sample / "run/config.json").read_bytes() == before


@pytest.mark.parametrize("sample", SAMPLES[:1], ids=["v1"], indirect=True)
def test_a_search_of_other_questions_waits_for_a_run_that_asks_them(sample):
    settings = stored_config(sample)
    reworded = copy.deepcopy(settings)
    reworded.prompt.template = "Q: {question}"
    with pytest.raises(InputError, match="other settings: questions"):
        pipeline.execute(reworded, str(sample / "run"))
    reworded.routing.ship = "gates"
    for one, has_findings in ((reworded, False), (settings, True)):
        with workdir.opened(run := Run(one, str(sample / "run")), ["train"]):
            assert bool(run.findings) == has_findings


def test_a_later_version_is_refused(sample):
    file = sample / "run/routers/selection.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        RoutedLM.from_run(sample / "run")
