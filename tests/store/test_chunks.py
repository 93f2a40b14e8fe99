"""Work is done once, and again only if it is stale or damaged."""

import dataclasses
import shutil

import pytest
import safetensors.numpy

from drllm_jax.engine import rollouts
from drllm_jax.engine.replicas import Replicas
from drllm_jax.model.source import Source
from drllm_jax.routing.policy import Plan
from drllm_jax.runs.run import Run
from drllm_jax.storage import Folder
from drllm_jax.store import trials
from drllm_jax.store.checkpoints import Fitted
from drllm_jax.store.chunks import Store
from drllm_jax.tasks.graders import Exact, Maths
from tests import planted, tiny

DENSE = Plan((1, 1, 1, 1))


@pytest.fixture(scope="module")
def run(model, data):
    return Run(planted.config(model, data, data__max_train=8), "memory://unused")


@pytest.fixture
def store(run, tmp_path):
    return Store(Folder(tmp_path / "store"), run.replicas, 4)


def worked_on(store, questions, inputs=None):
    done = []
    stored = store.compute(
        "*.json", questions, lambda _, chunk: done.extend(chunk) or b"[1234]", inputs=lambda _: inputs, title=""
    )
    assert all(store.folder.read_json(file) == [1234] for _, file in stored)
    return len(done)


def test_other_questions_graders_or_inputs_are_other_work(store, run):
    assert [worked_on(store, run.train), worked_on(store, run.train[::-1])] == [8, 0]
    assert worked_on(store, run.train, inputs="other") == 8
    first, *rest = run.train
    for changed in (
        {"example": dataclasses.replace(first.example, accepted=("too",))},
        {"target": (5, 6)},
        *({"style": dataclasses.replace(first.style, grader=one)} for one in (Exact(), Maths(), Maths(final=True))),
    ):
        assert worked_on(store, [dataclasses.replace(first, **changed), *rest]) == 4


def replace_one_embedding(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] += 1
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


CHANGES = {
    "weights": replace_one_embedding,
    "settings": lambda folder: tiny.edit_config(folder, rms_norm_eps=0.1),
    "stop tokens": lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": 9}'),
    "template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_key_follows_the_model_and_not_its_place(store, model, tmp_path, change):
    def key(dtype="float32"):
        return Store(store.folder, Replicas(Source(str(tmp_path / "model")), dtype), 4).key

    folder = shutil.copytree(model, tmp_path / "model")
    assert key() == store.key != key("bfloat16")
    CHANGES[change](folder)
    assert key() != store.key


@pytest.mark.parametrize("content", [b"", b"[12", b"[1235]"])
def test_a_damaged_chunk_is_named_and_redone(store, run, tmp_path, capsys, content):
    worked_on(store, run.train)
    (file := min((tmp_path / "store").glob("*.json"))).write_bytes(content)
    assert worked_on(store, run.train) == 4 and f"{file} is damaged" in capsys.readouterr().err


def test_a_policy_is_fitted_once_unless_it_is_damaged(store, tmp_path):
    made = []

    def fit(inputs):
        return store.fitted("gates", inputs, lambda: made.append(1) or Fitted(tiny.random_gates(), {"try": len(made)}))

    assert [fit(inputs).notes["try"] for inputs in "aab"] == [1, 1, 2]
    for file in (tmp_path / "store").rglob("manifest.ocdbt"):
        file.write_bytes(b"")
    assert fit("a").notes["try"] == 3


def test_methods_run_together_and_none_runs_twice(store, run, monkeypatch):
    batches, gates = [], tiny.random_gates()

    def roll_out(engine, tokenizer, pairs, **options):
        batches.append(len(pairs))
        return rollouts.roll_out(engine, tokenizer, pairs, **options)

    monkeypatch.setattr(trials, "roll_out", roll_out)
    first = trials.run(store, run.train, {"dense": DENSE, "gates": gates, "twice": DENSE}, title="")
    assert batches == [8, 8] and first["twice"] == first["dense"] != first["gates"]

    plans = dict(zip(run.train, trials.decide(store, run.train, gates), strict=True))
    second = trials.run(store, run.train, {"each": dict.fromkeys(run.train, DENSE), "decided": plans}, title="")
    assert batches[2:] == [4, 4] and second["each"] == first["dense"]
    for decided, gated in zip(second["decided"], first["gates"], strict=True):
        assert decided.route == (1, 0, 2, 1) and decided.gold_logprob == pytest.approx(gated.gold_logprob, abs=1e-3)


def test_parts_that_were_interrupted_in_writing_are_made_together_again(store, run, monkeypatch):
    made, write, calls = [], Store._write, iter(range(9))

    def compute(*parts):
        def work(_, __, lacking):
            made.append(lacking)
            return [b"1"] * len(lacking)

        store.compute_parts("*.json", run.train[:4], work, inputs=lambda _: {part: part for part in parts}, title="")

    def interrupted(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        write(*arguments)

    monkeypatch.setattr(Store, "_write", interrupted)
    compute("dense")
    with pytest.raises(KeyboardInterrupt):
        compute("dense", "a", "b")
    compute("dense", "a", "b")
    compute("dense", "a", "b")
    assert made == [["dense"], ["a", "b"], ["a", "b"]]


def test_an_adapted_method_runs_on_its_own_engine(store, run):
    def doubled(engine):
        return engine.with_layers([engine.model.layers[i] for i in (0, 1, 1, 3)], shares_prefixes=True)

    methods = {"dense": DENSE, "adapted": trials.Adapted("doubled", DENSE, doubled), "same": Plan((1, 2, 0, 1))}
    found = trials.run(store, run.train, methods, title="")
    scores = {name: [rollout.gold_logprob for rollout in found[name]] for name in methods}
    assert scores["adapted"] == pytest.approx(scores["same"], abs=1e-3) and scores["adapted"] != scores["dense"]
