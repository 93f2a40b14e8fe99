import shutil

import pytest

from drllm_jax import config as configuration
from drllm_jax import dry_run
from drllm_jax.errors import InputError
from drllm_jax.runs import preview
from drllm_jax.runs.forecast import Forecast, Workload
from drllm_jax.runs.run import Run, open_model
from tests import tiny
from tests.tasks import files


@pytest.fixture
def reviews(tmp_path):
    rows = [
        {"Text": f"red {index} " + "sun " * 30, "label": ("cat", "dog")[index % 2], "id": 1} for index in range(100)
    ]
    return files.save(tmp_path / "reviews.jsonl", [*rows, rows[0] | {"label": "dog"}])


@pytest.fixture
def large(model, tmp_path):
    """A config.json with nothing beside it."""
    shutil.copy(f"{model}/config.json", tmp_path)
    tiny.edit_config(tmp_path, hidden_size=1024, head_dim=256, intermediate_size=4096, vocab_size=32768)
    config = configuration.default()
    config.update_from_flattened_dict({"model.name": str(tmp_path), "model.dtype": "float32", "search.method": "sweep"})
    return config


def printed(config, capsys):
    dry_run.report(config)
    output = capsys.readouterr().out
    assert max(map(len, output.splitlines())) <= 100
    return " ".join(output.split())


def test_a_run_and_a_dry_run_say_what_was_understood(model, reviews, tmp_path, capsys):
    config = files.config(reviews, model__name=model, routing__budget=0.5, eval__budgets=())
    run, output = Run(config, str(tmp_path / "run")), printed(config, capsys)
    assert " ".join(preview.describe(run, seconds=False).split()) in output
    first = run.train[0].example
    assert f"Prompt | Labels: cat, dog | | Text: {first.question} | Label: Gold | {first.answer}" in output
    assert "classification into 2 labels" in output and "question = 'Text'; answer = 'label'; not used: 'id'" in output
    assert "15 validation, 20 test" in output and "1 question(s) have rows that disagree" in output
    assert (
        f"{config.gates.min_steps} gate steps" in output and f"{2 * config.gates.repair_steps} more to drop 2" in output
    )
    assert all(name in output for name in ("Memory", "Disk", "Time")) and "search" not in output


def test_a_dry_run_needs_only_the_config(large, capsys):
    large.routing.methods = "value"
    output = printed(large, capsys)
    assert "0.48 GiB of weights" in output and "49500 search rollouts" in output
    large.update_from_flattened_dict({"mesh.model": 4, "data.tasks": "arc_easy", "search.method": "mcts"})
    output = printed(large, capsys)
    assert "0.12 GiB of weights" in output and "51000 search rollouts" in output and "not counted" in output


def test_disk_counts_features_and_the_export(large):
    large.routing.methods = "value,paper"
    replicas = open_model(large)
    disk = Forecast(large, replicas, Workload(24000, 10, 10, 100, 5, 5)).disk()
    assert disk["features"] == 4 * 1024 * tiny.LAYERS * (2 * 24000 + 8 * 1000)
    assert disk["export"] == replicas.layout.weight_bytes


def test_a_question_that_is_too_long_is_refused_now(model, reviews):
    with pytest.raises(InputError, match="the limit is 10"):
        dry_run.report(files.config(reviews, model__name=model, prompt__max_tokens=10))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_has_a_forecast(family, folders):
    config = configuration.default()
    config.model.name = folders(family)
    forecast = Forecast(config, open_model(config), Workload(100, 10, 10, 20, 2, 2))
    assert "GiB of weights" in forecast.memory() and all(operations > 0 for _, operations in forecast.work())


def test_baselines_under_a_budget_count_their_repair_steps(large):
    large.update_from_flattened_dict({"routing.budget": 0.5, "eval.baselines": "lora,mindskip", "gates.max_steps": 10})
    work = dict(Forecast(large, open_model(large), Workload(1000, 10, 10, 20, 2, 2)).work())
    assert f"{10 + 2 * (10 + 2 * large.gates.repair_steps)} steps for the baselines" in work
