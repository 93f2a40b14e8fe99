"""Whole runs with gates on a small model."""

import json
import random
import shutil

import numpy as np
import pytest

from drllm_jax import RoutedLM, config, pipeline
from drllm_jax.errors import InputError
from drllm_jax.methods import lessons, trainer
from drllm_jax.runs.run import Run
from drllm_jax.storage import Folder
from drllm_jax.store.shipped import Selection
from drllm_jax.tasks import prompts
from drllm_jax.tasks.task import Example
from tests import planted, tiny


def rows(count, answer=lambda choices, rng: "sun"):
    """The right choice is always the same word, which a random model does not know."""
    rng, found = random.Random(0), []
    for _ in range(count):
        choices = rng.sample([*rng.sample(tiny.WORDS[:8], 3), "sun"], 4)
        question = " ".join(rng.choices(tiny.WORDS, k=5))
        found.append({"question": question, "choices": choices, "answer": answer(choices, rng)})
    return found


def settings(model, data, **changes):
    short = {"routing__methods": "gates", "gates__min_steps": 24, "gates__max_steps": 24}
    return planted.config(model, data, **short | changes)


def results(workdir, task="custom"):
    return json.loads((workdir / "eval/results.json").read_text())[task]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return planted.save(tmp_path_factory.mktemp("gates") / "rows.jsonl", rows(300))


@pytest.fixture(scope="module")
def gated(model, file, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("gated")
    pipeline.execute(settings(model, file), str(workdir), ["train"])
    pipeline.execute(settings(model, file), str(workdir))
    return workdir


@pytest.fixture
def workdir(gated, tmp_path):
    return shutil.copytree(gated, tmp_path / "run")


def test_gates_ship_without_a_search(gated):
    found = results(gated)
    assert Selection.read(Folder(gated)).shipped == "gates" and not (gated / "search/labels.jsonl").exists()
    assert found["routed"]["accuracy"] > 0.9 and found["dense"]["accuracy"] < 0.5
    assert {"paper", "value", "fixed"}.isdisjoint(found)
    curve = [entry["validation_loss"] for entry in planted.lines(gated / "routers/logs/history.jsonl")]
    assert curve[-1] < 0.7 * curve[0]


def test_only_prompts_like_the_training_ones_are_gated(gated, lm):
    asked = [row["prompt"] for row in planted.lines(gated / "eval/predictions.jsonl")][:1]
    foreign = [asked[0] + " well,", "Question: " + "1234567 " * 6 + "\nAnswer:"]
    texts, routed = asked + foreign, RoutedLM.from_run(gated, routers="gates")
    changes = np.subtract(routed.score(texts, [" sun"] * 3), lm.score(texts, [" sun"] * 3))
    assert changes[0] > 1 and np.abs(changes[1:]).max() < 1e-4
    assert routed.score(asked, [" sun"], ["1111"]) == pytest.approx(lm.score(asked, [" sun"]), abs=1e-4)


def test_random_answers_ship_dense(model, tmp_path):
    file = planted.save(tmp_path / "a.jsonl", rows(300, lambda choices, rng: rng.choice(choices)))
    pipeline.execute(settings(model, file), str(tmp_path / "run"), ["train"])
    assert Selection.read(Folder(tmp_path / "run")).shipped == "dense"


def test_a_budget_drops_layers_and_is_compared_with_trained_baselines(model, file, workdir):
    pipeline.execute(settings(model, file, routing__budget=0.75, eval__baselines="lora"), str(workdir))
    found, selection = results(workdir), Selection.read(Folder(workdir))
    assert set(selection.checkpoints) == {"routed", "gates", "gates_3", "gates_2", "by_difficulty"}
    assert found["routed"]["layer_share"] < 0.77 and found["routed"]["accuracy"] > 0.8
    assert found["lora"]["accuracy"] > 0.8 and found["shortgpt_lora"]["compute_share"] == 0.75
    deeper, shallower = (
        selection.load(Folder(workdir), name).policy.only_plan.route for name in ("gates_3", "gates_2")
    )
    assert all(after <= before for before, after in zip(deeper, shallower, strict=True))


def test_a_tolerance_ships_the_shallowest_gates_that_meet_it(model, file, workdir):
    pipeline.execute(settings(model, file, routing__tolerance=2.0), str(workdir), ["train"])
    assert Selection.read(Folder(workdir)).shipped == "gates_2"


def test_a_chat_classifier_keeps_its_system_message_and_examples(model, tmp_path):
    def chat(text):
        turns = ("system", "Name the sky."), ("user", text), ("assistant", "snow" if "snow" in text else "sun")
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    file = planted.save(tmp_path / "a.jsonl", [chat(row["question"]) for row in rows(100)])
    asked = settings(model, file, routing__ship="gates", prompt__shots=1, gates__max_steps=4)
    pipeline.execute(asked, str(tmp_path / "run"), ["train"])
    lm, test = RoutedLM.from_run(tmp_path / "run"), Run(asked, str(tmp_path / "run")).test
    new = prompts.ask("", Example("", test[0].example.question, ""), lm.style(), lm.tokenizer)
    assert new.prompt == test[0].prompt and "Name the sky." in new.text and lm.plans([new.prompt])[0].gates_identity


def test_every_answer_fits_the_reply(model, tmp_path):
    answers = [{"question": row["question"], "answer": "7" * (index + 40)} for index, row in enumerate(rows(20))]
    run = Run(settings(model, planted.save(tmp_path / "a.jsonl", answers)), str(tmp_path / "run"))
    assert all(40 <= len(one.continuations[0]) <= one.style.max_new_tokens for one in run.train + run.test)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "llama"])
def test_every_family_learns_gates(folders, file, tmp_path, family):
    pipeline.execute(settings(folders(family), file, data__max_validation=45), str(tmp_path), ["train"])
    evidence = Selection.read(Folder(tmp_path)).evidence["gates"]
    assert evidence["fixed"] > evidence["broken"] + 4


def test_a_rerun_trains_nothing_again(model, file, workdir, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "fit", lambda *_, **__: pytest.fail("trained again"))
    pipeline.execute(settings(model, file, routing__ship="gates"), str(workdir), ["train"])
    assert "routing.ship" in Selection.read(Folder(workdir)).reason


def test_each_template_keeps_its_own_gates(model, file, gated, tmp_path):
    limits = {"data__max_validation": 45, "data__max_train": 195, "data__max_test": 8}
    both = settings(model, file, data__tasks="custom,arithmetic", routing__ship="gates", **limits)
    pipeline.execute(both, str(tmp_path), ["train"])
    policy, lm = Selection.read(Folder(tmp_path)).load(Folder(tmp_path)).policy, RoutedLM.from_run(tmp_path)
    assert len(policy.gates.scales) == 2
    for question in Run(both, str(tmp_path)).train[:2]:
        tokens, profile = np.array([question.prompt]), ["custom", "arithmetic"].index(question.task)
        own = lm.model(tokens, routes="1111", gates=policy.gates.scales[profile]).logits
        np.testing.assert_allclose(lm.model(tokens).logits, own, atol=1e-4)
    texts = [row["prompt"] for row in planted.lines(gated / "eval/predictions.jsonl") if row["method"] == "dense"]
    assert np.median(np.subtract(*(lm.score(texts, [word] * len(texts)) for word in (" sun", " red")))) > 2


def test_a_model_that_must_reason_learns_its_own_correct_replies(model, tmp_path, monkeypatch):
    (tmp_path / "even.py").write_text("def grade(reply, answer):\n    return len(reply) % 2 == 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    file = planted.save(tmp_path / "a.jsonl", [{"question": row["question"], "answer": "zzz"} for row in rows(30)])
    run = Run(settings(model, file, prompt__grader="even:grade", prompt__max_new_tokens=40), str(tmp_path / "run"))
    taught = lessons.of(run.store("routers"), run.train, 100)
    assert 0 < len(taught) < len(run.train)
    assert not any("zzz" in run.replicas.tokenizer.decode(lesson.replies[0]) for lesson in taught)


@pytest.mark.parametrize(
    ("changes", "methods"),
    [
        ({}, ("gates",)),
        ({"routing.ship": "value"}, ("gates", "value")),
        ({"routing.methods": "Fixed, paper"}, ("paper", "fixed")),
        ({"routing.methods": "paper", "routing.budget": 0.9}, ("gates", "paper")),
        ({"routing.methods": "gates,value,fixed", "export.format": "unrolled"}, ("gates", "fixed")),
    ],
)
def test_a_run_fits_what_its_settings_need(changes, methods):
    asked = config.default()
    asked.update_from_flattened_dict(changes)
    assert config.methods(asked) == methods and config.needs_search(asked) == (methods != ("gates",))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"routing.methods": "gate"}, "may list gates"),
        ({"routing.methods": ""}, "must list some"),
        ({"eval.baselines": "qlora"}, "may list lora"),
        ({"routing.budget": 0.8, "routing.tolerance": 1.0}, "not both"),
        ({"routing.ship": "paper", "export.format": "unrolled"}, "cannot hold"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(changes, cause):
    asked = config.default()
    asked.update_from_flattened_dict(changes)
    with pytest.raises(InputError, match=cause):
        config.validate(asked)
