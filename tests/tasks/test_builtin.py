import itertools
import re

import datasets
import pytest

from drllm_jax import config as configuration
from drllm_jax.errors import InputError
from drllm_jax.tasks import arithmetic, dart, registry
from tests.tasks import files


def load(tasks, root="", chat=False, **limits):
    config = configuration.default()
    config.data.update(tasks=tasks, root=str(root), **limits)
    config.prompt.grader = "letter"
    return registry.load(config.data, config.prompt, chat)


def test_arithmetic():
    splits = arithmetic.load()
    assert {name: len(part) for name, part in splits.items()} == {
        "test": 1500,
        "validation": 1000,
        "train": 5500,
    }
    examples = list(itertools.chain(*splits.values()))
    assert len({example.question for example in examples}) == 8000
    kinds = r"\d\d [-+] \d\d|\d\d \* [2-9]|\d{3} \+ \d{3}|\d\d? \+ \d\d? \+ \d\d?"
    assert all(re.fullmatch(kinds, e.question) and eval(e.question) == int(e.answer) >= 0 for e in examples)
    (task,) = load("arithmetic", chat=True, max_train=7)
    assert task.splits["train"] == splits["train"][:7] and not task.style.chat


def arc_row(question, labels="ABCD", key="B"):
    return {
        "id": question,
        "question": question,
        "choices": {"text": list("vwxyz")[: len(labels)], "label": list(labels)},
        "answerKey": key,
    }


ARC = {
    ("ARC-Easy", "train"): [arc_row("digits", "1234", "3"), arc_row("five", "ABCDE", "E"), arc_row("Shared")],
    ("ARC-Easy", "validation"): [arc_row("v1")],
    ("ARC-Easy", "test"): [arc_row("t1")],
    ("ARC-Challenge", "train"): [arc_row("c")],
    ("ARC-Challenge", "validation"): [arc_row("v2")],
    ("ARC-Challenge", "test"): [arc_row("shared", "ABC")],
}
POOL = [
    {"query": f"q{index}", "gt_ans": str(index) if index else "", "query_metadata": {"level": 1 + index % 2}}
    for index in range(40)
]


@pytest.fixture
def fake_hub(monkeypatch):
    def load_dataset(name, subset, split):
        rows = {
            "allenai/ai2_arc": ARC.get((subset, split)),
            "EleutherAI/hendrycks_math": [
                {
                    "problem": row["query"],
                    "level": f"Level {row['query_metadata']['level']}",
                    "solution": f"So \\boxed{{{row['gt_ans']}}}.",
                }
                for row in POOL
            ]
            if split == "train"
            else [{"problem": subset, "level": "Level 1", "solution": "So $\\boxed{\\frac{1}{2}}$."}],
        }
        return datasets.Dataset.from_list(rows[name])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    dart._problems.cache_clear()


def test_arc_from_the_hub_and_from_a_folder(fake_hub, tmp_path):
    for (subset, split), rows in ARC.items():
        (tmp_path / "ai2_arc" / subset).mkdir(parents=True, exist_ok=True)
        files.save(tmp_path / "ai2_arc" / subset / f"{split}.jsonl", rows)
    easy, _ = tasks = load("arc_easy,arc_challenge")
    assert tasks == load("arc_easy,arc_challenge", tmp_path)
    assert {example.question: example.answer for example in easy.splits["train"]} == {
        "digits": "C",
        "five": "E",
    }
    assert easy.duplicates == 1
    assert [load("arc_easy", chat=chat)[0].style.max_new_tokens for chat in (True, False)] == [10, 2]


def test_dart_is_split_by_question_and_needs_no_pool(fake_hub, tmp_path):
    (task,) = load("dart_1")
    asked = [example.question for name in ("train", "validation") for example in task.splits[name]]
    assert sorted(asked) == sorted(f"q{index}" for index in range(2, 40, 2))
    assert [example.answer for example in task.splits["test"]] == ["\\frac{1}{2}"] * 7
    (tmp_path / "dart_math").mkdir()
    files.save(tmp_path / "dart_math/train.jsonl", POOL * 3)
    files.save(tmp_path / "dart_math/test.jsonl", [POOL[2] | {"query": "other"}])
    (copy,) = load("dart_1", tmp_path)
    assert all(copy.splits[name] == task.splits[name] for name in ("train", "validation"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"ARC-Easy/train\.jsonl"):
        load("arc_easy", tmp_path)
