"""The evaluate stage, on policies that are given instead of trained."""

import contextlib
import io
import itertools
import json
import math
import shutil

import numpy as np
import pytest

from drllm_jax import routes
from drllm_jax.evaluate import selection, speed
from drllm_jax.methods import rivals
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.runs import evaluating
from drllm_jax.runs.run import Run
from drllm_jax.store.checkpoints import Fitted
from drllm_jax.store.trials import Adapted
from tests import planted, tiny
from tests.pages import Tags

TEXTS = [" ".join(words) for words in itertools.product(tiny.WORDS[:5], repeat=3)]
LABELS = ("<i>", "red")
HISTORY = [{"step": step, "profile": 0, "layers": 4 - step, "loss": 1.0, "validation_loss": 2.0} for step in (0, 1)]
NOTES = {"history": HISTORY, "seconds": 7.0, "trained": 390, "questions": 80}
RUNGS = {"gates": (1, 1, 1, 1), "gates_3": (1, 0, 1, 1), "gates_2": (1, 0, 0, 1)}


@pytest.fixture(scope="module", autouse=True)
def brief_timing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(speed, "_ROUNDS", 1)
        patch.setattr(speed, "_SECONDS", 0)
        yield


def shipping(model, folder, rows, shipped, **changes):
    data = planted.save(folder / "rows.jsonl", rows)
    run = Run(planted.config(model, data, routing__methods="gates", **changes), str(folder / "run"))
    fitted = {name: Fitted(tiny.random_gates([route]).without_fallback(), NOTES) for name, route in RUNGS.items()}
    decision = selection.choose(run.store("routers"), {"gates": fitted["gates"].policy}, run.evidence, held_out={})
    routed = fitted.get(shipped) or Fitted(Policy.fixed(routes.dense(4), tiny.WIDTH), {})
    run.ship({"routed": routed, **fitted}, shipped=shipped, reason="Ships it.", evidence=decision.evidence)
    return run


def evaluated(run):
    """What the terminal shows."""
    with contextlib.redirect_stdout(io.StringIO()) as shown:
        evaluating.evaluate(run)
    return shown.getvalue()


@pytest.fixture(scope="module")
def labelled(model, tmp_path_factory):
    rows = [{"text": f"<script>{text}", "label": LABELS[row % 3 > 0]} for row, text in enumerate(TEXTS)]
    run = shipping(model, tmp_path_factory.mktemp("labelled"), rows, "gates_3", routing__budget=0.75)
    return run, evaluated(run)


@pytest.fixture
def copied(labelled, tmp_path):
    run = labelled[0]
    return Run(run.config.copy_and_resolve_references(), str(shutil.copytree(run.workdir.path, tmp_path / "run")))


def predicted(run, method):
    return [row for row in run.workdir.read_lines("eval/predictions.jsonl") if row["method"] == method]


def test_results_follow_from_the_predictions(labelled):
    run = labelled[0]
    results = run.workdir.read_json("eval/results.json")["custom"]
    assert list(results) == ["dense", "routed", "gates", "shuffled", "shortgpt", "early_exit", "majority", "calibrated"]
    for method, figures in results.items():
        rows = predicted(run, method)
        assert [row["correct"] for row in rows] == [row["output"] == row["answer"] for row in rows]
        assert (figures["n"], figures["accuracy"]) == (len(run.test), np.mean([row["correct"] for row in rows]))
        assert figures["classes"]["red"]["recall"] == np.mean(
            [row["correct"] for row in rows if row["answer"] == "red"]
        )
    assert {row["output"] for row in predicted(run, "majority")} == {"red"}
    assert [results[name]["mean_layers"] for name in ("routed", "gates", "shortgpt", "early_exit")] == [3, 4, 3, 3]


def test_the_summary_holds_the_curve_and_the_cost(labelled):
    run = labelled[0]
    summary = run.workdir.read_json("eval/summary.json")
    pruned = [(name, layers) for layers in (3, 2) for name in ("routed", "shortgpt", "early_exit")]
    points = [(point["method"], point["mean_layers"]) for point in summary["budget_sweep"]]
    assert points == [("dense", 4), ("routed", 4), *pruned]
    assert summary["budget_sweep"][2]["accuracy"] == summary["pooled"]["routed"]["accuracy"]
    assert summary["policy"] == run.selection().load(run.workdir).policy.identity and summary["route"] == "1011"
    assert summary["speed"]["routed"].keys() == {"seconds_per_question", "questions_per_second"}
    assert summary["outcome"] == "bad" and "at chance" in summary["verdict"] and "export takes" in summary["cost"]


def test_the_terminal_answers_three_questions_in_100_columns(labelled):
    run, shown = labelled
    assert all(text in shown for text in ("| routed (shipped)", "Did it help?", "What does it cost?", "What next?"))
    assert max(len(line) for line in shown.splitlines() if str(run.workdir) not in line) <= 100


def test_the_report_stands_alone_and_keeps_text_as_text(labelled):
    text = labelled[0].workdir.read("report.html").decode()
    tags = Tags(text).found
    assert "&lt;script&gt;" in text and "&lt;i&gt;" in text and not {"script", "i"} & {tag for tag, _ in tags}
    assert [attributes["src"][:5] for _, attributes in tags if "src" in attributes] == ["data:"] * 3
    assert "rows.jsonl" in text and "from_pretrained" in text and "skip 1" in text


def test_a_rerun_needs_no_weights_and_a_users_files_stay(labelled, copied):
    workdir = copied.workdir
    workdir.write("eval/plots/mine.png", b"mine")
    workdir.write("eval/plots/training.png", b"of an earlier run")
    evaluated(copied)
    assert "engines" not in vars(copied.replicas)
    assert workdir.read("eval/results.json") == labelled[0].workdir.read("eval/results.json")
    assert (workdir / "eval/plots").names() == {"mine.png", "layers.png", "depth.png", "gates.png"}
    evaluating.discard(workdir)
    assert (workdir / "eval/plots").names() == {"mine.png"} and (workdir / "eval").names() == {"plots", "trials"}
    assert not workdir.exists("report.html")


def test_trained_baselines_stand_beside_gates_with_their_costs(copied, monkeypatch):
    def fit(store, name, train, tuning, *, share, pruned, settings, seed):
        assert (share, sum(pruned)) == (0.75, 3)
        return rivals.Rival(Adapted(name, Plan(pruned), lambda engine: engine), 0.8, 1234, 5.0)

    monkeypatch.setattr(rivals, "fit", fit)
    copied.config.eval.baselines = "lora,flexidepth"
    assert "1,234" in evaluated(copied)
    results = copied.workdir.read_json("eval/results.json")["custom"]
    costs = {
        name: [one.get(key) for key in ("compute_share", "trained", "training_seconds")]
        for name, one in results.items()
    }
    assert costs["lora"] == costs["shortgpt_lora"] == costs["flexidepth"] == [0.8, 1234, 5]
    assert (costs["routed"], costs["shortgpt"]) == ([0.75, 390, 7], [0.75, 0, 0])


def test_text_gets_transformers_perplexity_and_dense_can_ship(model, stocks, tmp_path):
    run = shipping(model, tmp_path, [{"text": f"{text} {text}"} for text in TEXTS], "dense")
    shown, results = evaluated(run), run.workdir.read_json("eval/results.json")["custom"]
    total = sum(tiny.logprob(stocks("llama"), one.prompt, list(one.continuations[0])) for one in run.test)
    tokens = sum(len(one.continuations[0]) for one in run.test)
    assert results["dense"]["perplexity"] == pytest.approx(math.exp(-total / tokens), rel=1e-3)
    assert results["routed"] == results["dense"] and results["shortgpt"]["perplexity"] != results["dense"]["perplexity"]
    assert "ships the dense model" in " ".join(shown.split()) and "Accuracy" not in shown
    json.dumps(run.workdir.read_json("eval/summary.json"), allow_nan=False)
