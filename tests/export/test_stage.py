"""The export stage: what it refuses, what its card says, and that the card's snippet does as the run did."""

import contextlib
import json
import random
import re
import shutil
import textwrap

import pytest
import torch

from drllm_jax import RoutedLM, pipeline, routes
from drllm_jax.errors import InputError
from drllm_jax.export import asking, card, manifest
from drllm_jax.export import folder as exports
from drllm_jax.model.source import ROUTER_PREFIX, Source
from drllm_jax.routing.policy import Plan
from drllm_jax.runs import evaluating, exporting
from drllm_jax.runs.run import Run
from drllm_jax.storage import Folder
from drllm_jax.store.checkpoints import Fitted
from drllm_jax.tasks import graders, prompts
from drllm_jax.tasks.task import Example, Style
from tests import planted, tiny

NO_FIGURES = "not evaluated"


@pytest.fixture(autouse=True)
def remote_code_stays_here(tmp_path_factory, monkeypatch):
    modules = str(tmp_path_factory.getbasetemp() / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", modules)


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def export(model, data, workdir):
    """Exports a copy of the planted run again, and returns the card."""

    def export(model=model, **changes):
        pipeline.execute(planted.config(model, data, **changes), str(workdir), ["export"])
        return (workdir / "export/README.md").read_text()

    return export


def run_snippet(folder):
    """The names that the card's code defines."""
    code = re.search(r"## Use\n\n(.*?)\n\nRun it", (folder / "README.md").read_text(), re.DOTALL)[1]
    with contextlib.chdir(folder):
        exec(textwrap.dedent(code), names := {})
    return names


def routed_rows(workdir):
    return [row for row in planted.lines(workdir / "eval/predictions.jsonl") if row["method"] == "routed"]


def test_the_card_quotes_the_run_and_its_snippet_chooses_as_the_run_did(model, data, finished):
    text, summary = (
        (finished / "export/README.md").read_text(),
        json.loads((finished / "eval/summary.json").read_text()),
    )
    assert summary["verdict"] in text and f"{summary['pooled']['routed']['accuracy']:.1%}" in text and model not in text
    choose, outputs = run_snippet(finished / "export")["choose"], {r["id"]: r["output"] for r in routed_rows(finished)}
    for question in Run(planted.config(model, data), str(finished)).test[:20]:
        assert choose(question.example.question, question.example.choices) == outputs[question.id]


def test_a_named_route_gets_no_figures_of_another_model(export, workdir, lm):
    with pytest.raises(InputError, match=r"export\.route="):
        export(export__format="unrolled")
    text = export(export__format="unrolled", export__route="2021")
    assert NO_FIGURES in text and "%" not in text and "points" not in text
    (prompt,), reopened = tiny.random_prompts([9]), RoutedLM.from_pretrained(workdir / "export", dtype="float32")
    assert reopened.route([prompt]) == [routes.dense(5)] and not list(workdir.glob("export/*.py"))
    expected = lm.generate([prompt], 6, ["2021"])[0].token_ids
    assert (
        reopened.generate([prompt], 6)[0].token_ids
        == tiny.greedy(tiny.stock(workdir / "export"), prompt, 6)
        == expected
    )


@pytest.mark.parametrize("key", ["policy", "test"])
def test_figures_of_another_policy_or_test_set_are_left_out(key, export, workdir):
    summary = json.loads((workdir / "eval/summary.json").read_text())
    (workdir / "eval/summary.json").write_text(json.dumps(summary | {key: "another"}))
    text = export()
    assert NO_FIGURES in text and summary["verdict"] not in text


def test_routers_alone_name_their_model_where_it_is_now(export, workdir, model, finished, tmp_path):
    moved = str(shutil.copytree(model, tmp_path / "moved"))
    assert moved not in export(moved, export__format="routers")
    source = Source(str(workdir / "export"))
    assert all(name.startswith(ROUTER_PREFIX) for name in source.all_tensors)
    reopened = run_snippet(workdir / "export")["lm"]
    assert reopened.replicas.source.name == moved
    assert reopened.policy.identity == RoutedLM.from_run(finished).policy.identity


def test_faults_are_refused_before_any_work(model, data, tmp_path):
    with pytest.raises(InputError, match=r"needs export\.format=unrolled"):
        pipeline.execute(planted.config(model, data, export__route="0001"), str(tmp_path))
    (tmp_path / "export").symlink_to(tmp_path / "nowhere")
    with pytest.raises(InputError, match="must be a folder"):
        pipeline.execute(planted.config(model, data), str(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["export"]


@pytest.mark.parametrize(("kind", "dtype"), [("routed", "bfloat16"), ("unrolled", "float32")])
def test_a_classifiers_snippet_reproduces_its_card(kind, dtype, model, tmp_path):
    """The run's own figure is not the folder's: it is of bfloat16, or some of its prompts fell back."""
    rng, labels = random.Random(0), ("red", "red cat", "dog", "sun")
    rows = [{"text": " ".join(rng.choices(tiny.WORDS, k=5)), "label": rng.choice(labels)} for _ in range(120)]
    changes = {"model__dtype": dtype, "routing__methods": "gates", "export__format": kind}
    run = Run(planted.config(model, planted.save(tmp_path / "texts.jsonl", rows), **changes), str(tmp_path / "run"))
    fitted = Fitted(tiny.random_gates(limit=_median_distance(run)), {})
    run.ship({"routed": fitted, "gates": fitted}, shipped="gates", reason="", evidence={})
    evaluating.evaluate(run)
    exporting.export(run)
    assert len({row["route"] for row in routed_rows(tmp_path / "run")}) == 2

    folder, texts = tmp_path / "run/export", [question.example.question for question in run.test]
    found = list(map(run_snippet(folder)["classify"], texts))
    assert found == RoutedLM.from_pretrained(folder, dtype="float32").classify(texts)
    accuracy = sum(label == q.example.answer for label, q in zip(found, run.test, strict=True)) / len(found)
    text = (folder / "README.md").read_text()
    assert f"has an accuracy of {accuracy:.1%} on the run's {len(found)} test questions" in text
    assert ("| dense" in text) == ("computed in bfloat16" in text) == (kind == "routed")


def _median_distance(run):
    table = run.replicas.source.tensors["model.embed_tokens.weight"].open()[:]
    domain = tiny.random_gates().gates.domain
    distances = sorted(float(domain.distance(table[list(q.prompt[1:])].mean(0))[0]) for q in run.test)
    return sum(distances[len(distances) // 2 :][:2]) / 2


def test_a_stock_classifier_ends_its_label_under_plain_greedy_decoding(model, lm, tmp_path):
    style = Style("{question}:", None, labels=("red", "red cat"))
    task = asking.describe([prompts.ask("t", Example("", "a", ""), style, lm.tokenizer)], lm.tokenizer)
    manifest.replace(Folder(tmp_path), exports.unrolled(Source(model), Plan((1,) * 4), [*task["labels"].values()]), {})
    stock, said = tiny.stock(tmp_path), iter([*task["labels"]["red"], *task["labels"]["red cat"]])
    stock.lm_head.register_forward_hook(lambda _, __, logits: logits + 100 * (torch.arange(tiny.VOCAB) == next(said)))
    assert lm.tokenizer.decode(stock.generate(torch.tensor([[0, 9]]))[0, 2:].tolist()) == " red\n"


@pytest.mark.parametrize("chat", [False, True])
def test_the_snippet_asks_and_stops_as_the_run_did(chat, model, lm, tmp_path):
    shots = (Example("", "{question} {0}", "B", ("one", "two")),)
    style = Style(
        "{x} {question}\n{choices}\nAnswer:", graders.Letter(), chat, "Be \\boxed{}.", ("e",), 12, shots=shots
    )
    example = Example("", "red {choices}", "A", ("sun", "moon {}"))
    question = prompts.ask("t", example, style, lm.tokenizer)
    notes = {"prompts": {"t": style.to_json()}, "tasks": {"t": asking.describe([question], lm.tokenizer)}}
    text = card.write(notes, {"name": "m", "revision": ""}, "unrolled", plan=None, reason="", results="")
    files = exports.unrolled(Source(model), Plan((1,) * 4), []) | {"README.md": text.encode}
    manifest.replace(Folder(tmp_path), files, notes)
    names = run_snippet(tmp_path)
    asked = names["task"]["prompt"].format(question=example.question, choices="A. sun\nB. moon {}")
    assert tuple(names["encode"](asked)) == question.prompt
    whole = lm.generate([question.prompt], 12)[0].text.lstrip()
    assert names["answer"](example.question, example.choices) == whole.partition("e")[0]
    names["task"]["stop"] = ["\n\n", whole[3:5]]
    assert names["answer"](example.question, example.choices) == whole.partition(whole[3:5])[0]
