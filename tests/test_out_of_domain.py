import pathlib
import random

import lm_eval
import pytest
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from drllm_jax import RoutedLM, out_of_domain
from drllm_jax.harness import HarnessLM
from tests import planted, tiny


@pytest.fixture(scope="module")
def manager():
    """Indexing all of lm-eval's tasks would take most of these tests' time."""
    tasks = pathlib.Path(lm_eval.tasks.__file__).parent
    folders = [tasks / name for name in ("piqa", "aime", "agieval", "gsm8k", "squadv2", "mmlu/default")]
    return TaskManager(include_path=folders, include_defaults=False)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("root"), random.Random(0)
    goals = [dict(zip(("goal", "sol1", "sol2"), rng.sample(tiny.WORDS, 3), strict=True)) for _ in range(30)]
    sums = [{"question": word, "answer": f"#### {len(word)}"} for word in tiny.WORDS]
    passage = {"id": "1", "title": "a", "context": "red cat", "question": "cat", "answers": {"text": ["red"]}}
    files = {
        "piqa/validation": [row | {"label": index % 2} for index, row in enumerate(goals)],
        "gsm8k/train": sums[2:],
        "gsm8k/test": sums[:2],
        "squad_v2/validation": [passage],
    }
    for name, rows in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        planted.save(folder / f"{name}.jsonl", rows)
    return str(folder)


def test_the_table(lm, model, root, manager):
    routed = RoutedLM(lm.replicas, tiny.random_gates([(1, 0, 1, 1)]))
    names = ["PIQA", "AIME24", "AGIEval", "MMLU"]
    table = dict(out_of_domain.compare(routed, names, root=root, limit=25, manager=manager))
    tasks, _ = out_of_domain.load_tasks(manager, "piqa", root)
    theirs = get_model("hf")(pretrained=model, dtype="float32", device="cpu")
    for method, one in (("dense", theirs), ("routed", HarnessLM(pretrained=routed))):
        found = lm_eval.simple_evaluate(one, tasks=tasks, limit=25, bootstrap_iters=0, task_manager=manager)
        assert table["PIQA"][method] == pytest.approx(100 * found["results"]["piqa"]["acc,none"])
    assert table["PIQA"]["n"] == 25 and table["PIQA"]["mean_layers"] == 3
    text = out_of_domain.describe(table)
    assert "AIME24: not run (the data folder has no AIME_2024)" in text and text.count("MMLU: not run") == 1


def test_a_task_loads_once_and_both_models_get_the_same_examples(lm, root, manager, monkeypatch):
    loads, written = [], []
    load_tasks = out_of_domain.load_tasks
    monkeypatch.setattr(out_of_domain, "load_tasks", lambda *given: loads.append(given[1]) or load_tasks(*given))

    def write(self, writings, plans):
        written.extend(writings)
        return [(" the red dog", plan.route) for plan in plans]

    monkeypatch.setattr(HarnessLM, "write", write)
    falls_back = RoutedLM(lm.replicas, tiny.random_gates(limit=0))
    table = dict(out_of_domain.compare(falls_back, ["GSM8K", "SQuADv2"], root=root, limit=None, manager=manager))
    assert loads == ["gsm8k", "squadv2"] and len(written) == 3
    assert table["SQuADv2"]["dense"] == table["SQuADv2"]["routed"] == pytest.approx(200 / 3)


@pytest.mark.parametrize(
    ("reply", "answers", "expected"),
    [
        (" The Normans.", ["Franks", "normans"], 1),
        ("red red cat", ["red dog"], 0.4),
        ("", ["red"], 0),
        (" a ", [], 1),
        ("unanswerable", [], 0),
    ],
)
def test_squad_f1(reply, answers, expected):
    assert out_of_domain.squad_f1(reply, answers) == pytest.approx(expected)


def test_a_limit_as_long_as_the_context_gets_the_room_that_is_left(lm):
    writing = HarnessLM(pretrained=lm)._writing("red cat", {"max_gen_toks": 32768})
    assert writing.context == lm.tokenizer.encode("red cat") and writing.max_new_tokens == 4096 - len(writing.context)
