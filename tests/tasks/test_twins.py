import hashlib
import itertools

import pytest

from drllm_jax.tasks import twins
from drllm_jax.tasks.task import Example
from tests.tasks.files import load, save


@pytest.mark.parametrize(
    "texts",
    [
        [
            "What's item 0?",
            "What\u2019s item 0?",
            "what's  ITEM 0",
            "Whats item 0 ?",
            "What's item 0!",
            '"What\'s item 0"',
        ],
        [
            "A well-known café.",
            "a well known cafe\u0301",
            "A well \u2013 known café\u2026",
            "\uff21 well-known\u200b café",
        ],
        ["3 - 2 + x", "3-2+x", "3 \u2212 2 + X"],
        ["東京は どこ\uff1f", "東京はどこ"],
    ],
)
def test_one_question_in_many_spellings(texts):
    assert len(set(map(twins.normalised, texts))) == 1


def test_punctuation_with_a_meaning_tells_questions_apart():
    texts = ["1 + 5", "1 - 5", "1 * 5", "1 / 5", "1.5", "15", "-15", "1 5", "1:5", ".15", "15%", "$15", "1! 5", "1 < 5"]
    texts += [
        "(a + b) * c",
        "a + b * c",
        "a - b",
        "a b",
        "a != b",
        "a = b",
        "x2",
        "x²",
        "f'(x)",
        "f(x)",
        "C#",
        "C",
        "?",
        "!",
    ]
    assert len(set(map(twins.normalised, texts))) == len(texts)


def test_choices_and_earlier_turns_belong_to_a_question():
    examples = [
        Example("", "Which?", "A", ("red", "blue")),
        Example("", "which", "B", ("Blue", "Red")),
        Example("", "Which?", "B", ("green", "red")),
        Example("", "Which?", "A", ("cat", "dog")),
        Example("", "Which?", "x"),
        Example("", "Which?", "x", history=(("user", "Hi"), ("assistant", "Hello"))),
    ]
    names = [example.identity for example in twins.identified(examples)]
    assert [names.index(name) for name in names] == [0, 0, 0, 3, 4, 5]
    assert [example.identity for example in twins.identified(examples[::-1])] == names[::-1]


@pytest.mark.parametrize(
    "twin",
    [
        lambda i, k: {"question": ("Item {}?", "item {}", "Item {} ?")[k].format(i), "answer": f"a{i}"},
        lambda i, k: {"question": f"Item {i}", "answer": f"a{i}", "choices": [*"xy"[:k], f"a{i}", *"xy"[k:]]},
        lambda i, k: {"question": f"Item {i}", "answer": f"a{i}", "choices": [f"a{i}", f"wrong {k}"]},
    ],
)
def test_twins_stay_in_one_split_and_are_held_out_once(tmp_path, twin):
    task = load(save(tmp_path / "a.jsonl", itertools.starmap(twin, itertools.product(range(100), range(3)))))
    train, validation, test = ([e.answer_text for e in task.splits[name]] for name in ("train", "validation", "test"))
    assert (len(train), len(validation), len(test)) == (3 * 65, 15, 20)
    assert len({*train, *validation, *test}) == 100 and (task.duplicates, task.conflicts) == (70, 0)


def test_conflicting_answers_are_counted(tmp_path):
    rows = [*((f"q{i}", "a") for i in range(10)), ("q0", "b"), ("Q1?", "c"), ("q1", "d"), ("q2", ["b", "a"])]
    assert load(save(tmp_path / "a.jsonl", [{"question": q, "answer": a} for q, a in rows])).conflicts == 2


def test_a_clean_file_splits_as_in_version_1(tmp_path):
    texts = [f"Is it {index}?" for index in range(20)]
    task = load(save(tmp_path / "a.jsonl", [{"question": text, "answer": "1"} for text in texts]))
    order = sorted(texts, key=lambda text: hashlib.sha256(text.lower().encode()).digest())
    assert [e.question for name in ("test", "validation", "train") for e in task.splits[name]] == order
