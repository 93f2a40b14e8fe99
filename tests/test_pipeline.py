"""Whole runs on a small model."""

import json
import random
import shutil

import pytest

from drllm_jax import RoutedLM, main, pipeline, routes
from drllm_jax.errors import InputError
from drllm_jax.search import driver
from drllm_jax.storage import Folder
from drllm_jax.store.shipped import Selection
from tests import planted, tiny
from tests.pages import Tags


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def results(workdir):
    return json.loads((workdir / "eval/results.json").read_text())["custom"]


def forbid_search(monkeypatch):
    monkeypatch.setattr(driver, "run", lambda *_: pytest.fail("searched again"))


def test_a_planted_gain_is_found_shipped_and_reported(finished):
    found = results(finished)
    assert list(found) == [
        "dense",
        "routed",
        "paper",
        "value",
        "fixed",
        "shuffled",
        "shortgpt",
        "early_exit",
        "search_ceiling",
    ]
    assert Selection.read(Folder(finished)).shipped == "value"
    assert found["routed"]["delta_ci95"][0] > 0
    assert found["routed"]["accuracy"] > max(found[name]["accuracy"] for name in ("fixed", "shuffled", "shortgpt"))
    assert found["shuffled"]["mean_layers"] == found["routed"]["mean_layers"] < 4
    assert found["shortgpt"]["mean_layers"] == found["early_exit"]["mean_layers"] == 3
    assert found["search_ceiling"]["accuracy"] == 1
    assert "Routing helps on 80 unseen questions" in (finished / "report.html").read_text()


def test_a_loaded_run_routes_as_its_report_says(finished):
    routed = [row for row in planted.lines(finished / "eval/predictions.jsonl") if row["method"] == "routed"]
    searched = {row["prompt"] for row in planted.lines(finished / "search/labels.jsonl")}
    assert len(searched) == 260 and searched.isdisjoint(row["prompt"] for row in routed)
    chosen = RoutedLM.from_run(finished).route([row["prompt"] for row in routed])
    assert list(map(routes.to_digits, chosen)) == [row["route"] for row in routed]


def test_unlike_prompts_run_dense(finished):
    prompts = tiny.random_prompts(range(5, 45))
    assert set(RoutedLM.from_run(finished).route(prompts)) == {routes.dense(4)}
    lm = RoutedLM.from_run(finished, routers="value")
    assert set(RoutedLM(lm.replicas, lm.policy.without_fallback()).route(prompts)) != {routes.dense(4)}


def test_shuffled_answers_ship_dense(model, data, tmp_path, capsys):
    rng = random.Random(0)
    rows = [row | {"answer": rng.choice(row["choices"])} for row in planted.lines(data)]
    pipeline.execute(planted.config(model, planted.save(tmp_path / "a.jsonl", rows)), str(tmp_path / "run"))
    assert results(tmp_path / "run")["routed"] == results(tmp_path / "run")["dense"]
    output = capsys.readouterr().out
    assert "ships the dense model" in output and output.index("not clearly above chance") < output.index("Search:")


def test_a_budget_holds_and_reuses_the_search(model, data, workdir, monkeypatch):
    share = 0.6
    forbid_search(monkeypatch)
    pipeline.execute(planted.config(model, data, routing__budget=share, gates__max_steps=8), str(workdir))
    selection, found = Selection.read(Folder(workdir)), results(workdir)
    assert selection.evidence[selection.shipped]["mean_layers"] <= 4 * share
    assert found["routed"]["layer_share"] < share + 0.04  # 80 questions, and a layer is a quarter
    assert found["routed"]["accuracy"] >= found["early_exit"]["accuracy"]


def test_the_knob_and_what_retraining_outdates(model, data, workdir, monkeypatch):
    forbid_search(monkeypatch)
    config = planted.config(model, data, routing__ship="paper", routing__knob=1.0, train__windows=2)
    with pytest.raises(InputError, match="run the train stage"):
        pipeline.execute(config, str(workdir), ["evaluate"])
    assert json.loads((workdir / "config.json").read_text())["config"]["routing"]["ship"] == "auto"
    pipeline.execute(config, str(workdir), ["train"])
    assert RoutedLM.from_run(workdir).route(["anything"]) == [(2, 2, 2, 2)]
    assert not any((workdir / name).exists() for name in ("export/config.json", "report.html", "eval/results.json"))


@pytest.mark.parametrize(("stage", "changes"), [("train", {"train__epochs": 1}), ("export", {})])
def test_an_export_that_is_the_model_is_not_replaced(data, workdir, stage, changes):
    with pytest.raises(InputError, match="own export"):
        pipeline.execute(planted.config(str(workdir / "export"), data, **changes), str(workdir), [stage])
    assert (workdir / "export/model.safetensors").exists()


def test_a_remote_workdir(model, data, finished):
    pipeline.execute(planted.config(model, data), "memory://bucket/run")
    remote = Folder("memory://bucket/run")
    for name in ("search/labels.jsonl", "eval/results.json", "export/model.safetensors"):
        assert remote.read(name) == (finished / name).read_bytes()
    assert RoutedLM.from_run("memory://bucket/run").policy.routers.max_edits == 1


@pytest.mark.parametrize(("method", "most"), [("sweep", 9), ("mcts", 13)])
def test_generated_answers_through_the_command_line(model, tmp_path, monkeypatch, capsys, method, most):
    rows = [{"question": f"<script>{a} {b}", "answer": "<img src=x>"} for a in tiny.WORDS[:5] for b in tiny.WORDS[:4]]
    (tmp_path / "own.py").write_text("def grade(reply, answer):\n    return len(reply) % 2 == 0\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    changes = {
        "search__method": method,
        "search__simulations": 12,
        "routing__ship": "fixed",
        "prompt__grader": "own:grade",
    }
    main.main(
        [
            "main",
            *planted.command(
                model, planted.save(tmp_path / "a.jsonl", rows), "runs/a", prompt__max_new_tokens=3, **changes
            ),
        ]
    )
    labels = planted.lines("runs/a/search/labels.jsonl")
    for row in labels:
        tried = [rollout["route"] for rollout in row["rollouts"]]
        assert tried[0] == "1111" and len(tried) == len(set(tried)) <= most and (method == "mcts" or len(tried) == 9)
        assert all(rollout["gold_logprob"] < 0 for rollout in row["rollouts"])
        correct = [sum(map(int, rollout["route"])) for rollout in row["rollouts"] if rollout["correct"]]
        assert (row["route"] and sum(map(int, row["route"]))) == min(correct, default=None)
        assert row["prompt"].startswith("<s>Date")
    text = (tmp_path / "runs/a/report.html").read_text()
    tags = Tags(text).found
    assert "&lt;script&gt;" in text and not any(tag == "script" for tag, _ in tags)
    assert [attributes["src"][:5] for tag, attributes in tags if tag == "img"] == ["data:"] * 2
    assert "| routed (shipped)" in capsys.readouterr().out
