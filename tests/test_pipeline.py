"""Whole runs on a small model."""

import html.parser
import json
import random
import shutil

import filelock
import pytest

from drllm_jax import RoutedLM, generate, main, pipeline, routes
from drllm_jax.errors import InputError
from drllm_jax.methods import value
from drllm_jax.search import driver
from drllm_jax.storage import Folder
from drllm_jax.store.shipped import Selection
from drllm_jax.tasks import arc
from tests import planted, tiny


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def results(workdir):
    return json.loads((workdir / "eval/results.json").read_text())["custom"]


def forbid_search(monkeypatch):
    monkeypatch.setattr(driver, "search_chunk", lambda *_: pytest.fail("searched again"))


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


def test_results_follow_from_the_predictions(finished):
    predictions = planted.lines(finished / "eval/predictions.jsonl")
    dense, routed = ([row for row in predictions if row["method"] == name] for name in ("dense", "routed"))
    changes = [new["correct"] - old["correct"] for old, new in zip(dense, routed, strict=True)]
    figures = results(finished)["routed"]
    assert (figures["fixed"], figures["broken"], figures["n"]) == (changes.count(1), changes.count(-1), 80)
    assert figures["accuracy"] == sum(row["correct"] for row in routed) / 80
    searched = {row["prompt"] for row in planted.lines(finished / "search/labels.jsonl")}
    assert len(searched) == 260 and searched.isdisjoint(row["prompt"] for row in dense)
    lm = RoutedLM.from_run(finished)
    assert [routes.to_digits(route) for route in lm.route([row["prompt"] for row in routed])] == [
        row["route"] for row in routed
    ]


def test_unlike_prompts_run_dense(finished):
    prompts = tiny.random_prompts(range(5, 45))
    assert set(RoutedLM.from_run(finished).route(prompts)) == {routes.dense(4)}
    assert set(RoutedLM.from_run(finished, routers="value").route(prompts)) != {routes.dense(4)}


def test_shuffled_answers_ship_dense(model, data, tmp_path, capsys):
    rng = random.Random(0)
    rows = [row | {"answer": rng.choice(row["choices"])} for row in planted.lines(data)]
    pipeline.execute(planted.config(model, planted.save(tmp_path / "a.jsonl", rows)), str(tmp_path / "run"))
    assert results(tmp_path / "run")["routed"] == results(tmp_path / "run")["dense"]
    output = capsys.readouterr().out
    assert "ships the dense model" in output and output.index("not clearly above chance") < output.index("Search:")


@pytest.mark.parametrize("share", [0.8, 0.6])
def test_a_budget_holds_and_reuses_the_search(model, data, workdir, monkeypatch, share):
    forbid_search(monkeypatch)
    pipeline.execute(planted.config(model, data, routing__budget=share), str(workdir))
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
    assert not any((workdir / name).exists() for name in ("export", "report.html", "eval/results.json"))


def test_routers_from_another_fit_stay_until_their_selection_is_deleted(model, data, workdir, monkeypatch):
    before, config = Selection.read(Folder(workdir)), planted.config(model, data)
    monkeypatch.setattr(value, "VERSION", value.VERSION + 1)
    monkeypatch.setattr(value, "THRESHOLD", 10.0)
    pipeline.execute(config, str(workdir), ["train"])
    assert Selection.read(Folder(workdir)) == before and (workdir / "report.html").exists()

    (workdir / "routers/selection.json").unlink()
    pipeline.execute(config, str(workdir), ["train"])
    prompts = [row["prompt"] for row in planted.lines(workdir / "search/labels.jsonl")]
    assert set(RoutedLM.from_run(workdir, routers="value").route(prompts)) == {routes.dense(4)}
    assert Selection.read(Folder(workdir)).evidence["value"]["fixed"] == 0
    assert not any((workdir / name).exists() for name in ("export", "report.html"))


@pytest.mark.parametrize(("stage", "changes"), [("train", {"train__epochs": 1}), ("export", {})])
def test_an_export_that_is_the_model_is_not_replaced(data, workdir, stage, changes):
    with pytest.raises(InputError, match="own export"):
        pipeline.execute(planted.config(str(workdir / "export"), data, **changes), str(workdir), [stage])
    assert (workdir / "export/model.safetensors").exists()


def test_a_search_is_neither_reused_nor_overwritten_for_other_inputs(model, folders, data, workdir, tmp_path):
    before = {name: (workdir / name).read_bytes() for name in ("config.json", "search/labels.jsonl")}
    edited = planted.save(tmp_path / "b.jsonl", [row | {"answer": row["choices"][0]} for row in planted.lines(data)])
    for config, cause in (
        (planted.config(folders("qwen2"), data), "model"),
        (planted.config(model, edited), "questions"),
        (planted.config(model, data, prompt__template="Q: {question}"), "questions"),
        (planted.config(model, data, search__method="sweep"), r"search\.method"),
    ):
        with pytest.raises(InputError, match=f"other settings: {cause}"):
            pipeline.execute(config, str(workdir))
    assert before == {name: (workdir / name).read_bytes() for name in before}


def test_busy_and_foreign_folders_are_refused(model, data, workdir):
    with filelock.FileLock(workdir / ".lock"), pytest.raises(InputError, match="another run"):
        pipeline.execute(planted.config(model, data), str(workdir))
    (workdir / "config.json").write_text("{}")
    with pytest.raises(InputError, match="not a run's"):
        pipeline.execute(planted.config(model, data), str(workdir))


def test_routers_refuse_another_model(finished, tmp_path):
    with pytest.raises(InputError, match="another model"):
        RoutedLM.from_run(finished, base=tiny.save_model(tmp_path, seed=1))


def test_a_remote_workdir(model, data, finished):
    pipeline.execute(planted.config(model, data), "memory://bucket/run")
    remote = Folder("memory://bucket/run")
    for name in ("search/labels.jsonl", "eval/results.json", "export/model.safetensors"):
        assert remote.read(name) == (finished / name).read_bytes()
    assert RoutedLM.from_run("memory://bucket/run").policy.max_edits == 1


class Tags(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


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
    assert [attributes["src"][:5] for tag, attributes in tags if tag == "img"] == ["data:"] * 3
    assert "| routed (shipped)" in capsys.readouterr().out


def test_the_generate_command(finished):
    row = next(
        r
        for r in planted.lines(finished / "eval/predictions.jsonl")
        if r["method"] == "routed" and r["route"] != "1111"
    )
    question = row["prompt"].removeprefix("Question: ").removesuffix("\nAnswer:")
    lm = RoutedLM.from_run(finished)
    routed, dense = lm.generate([row["prompt"]] * 2, 4, [row["route"], "1111"])
    output = tiny.succeed(
        "-m", "drllm_jax.generate", f"--workdir={finished}", "--max_new_tokens=4", input=f"\n{question}\n"
    )
    assert f"routed  {routed.text!r}\ndense   {dense.text!r}\nroute   {row['route']}" in output
    assert f"routed  {row['output']!r}" in generate.show(lm, arc.RANKED, question, [row["output"]] * 2)
