import csv
import io
import json

import datasets
import pyarrow.parquet
import pytest

from drllm_jax import config as configuration
from drllm_jax.errors import InputError
from drllm_jax.tasks import registry
from tests import planted

ROWS = [
    ("Agent's number, please?", "007"),
    ('Price of "tea"; in €?', "1.50"),
    ("Größe {question}\nvon 東京?", "groß"),
    ("Nothing?", "None"),
    ("Sodium?", "NA"),
]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]


def load(train, **fields):
    config = configuration.default()
    config.update_from_flattened_dict(
        {"data.tasks": "custom", "data.train": str(train)} | {k.replace("__", "."): v for k, v in fields.items()}
    )
    return registry.load(config.data, config.prompt, False)[0]


def everything(task):
    return sorted((e for part in task.splits.values() for e in part), key=lambda example: example.question)


def table(rows=ROWS, header=("question", "answer"), **options):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | options).writerows([header, *rows])
    return text.getvalue()


JSON_LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
FILES = {
    "clean.csv": table(),
    "windows.CSV": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "titled.csv": "My questions, 2025,\n\n" + table([("", ""), *ROWS, ()], header=(" Question ", "ANSWER")),
    "indexed.csv": table([(i, a, q, "") for i, (q, a) in enumerate(ROWS)], header=("", "answer", "question", "")),
    "pasted.csv": table().replace(" ", "\xa0"),
    "clean.jsonl": JSON_LINES,
    "loose.jsonl": "\ufeff\r\n"
    + JSON_LINES.replace('"1.50"', "1.50").replace("\n", "\r\n\r\n").replace('"answer"', '"Answer"'),
    "array.json": json.dumps(RECORDS, indent=2),
    "wrapped.json": json.dumps({"data": RECORDS}),
    "lines.json": JSON_LINES,
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert [(e.question, e.answer) for e in everything(load(tmp_path / name))] == sorted(ROWS)


def test_parquet_the_hub_and_mapped_columns(tmp_path, monkeypatch):
    records = [{"Problem text": question, "gold": answer} for question, answer in ROWS]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    known = {("me/set", "main", "train"): datasets.Dataset.from_list(records)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: known[name, subset, split])
    for location in (tmp_path / "a.parquet", "hub:me/set:main"):
        task = load(location, data__columns__question="problem_text", data__columns__answer="gold")
        assert [(e.question, e.answer) for e in everything(task)] == sorted(ROWS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "prompt,answer\nx,1", "line 1: no column 'question'"),
        ("a.csv", "question,answer,Answer\nx,1,2", "more than one column 'answer'"),
        ("a.csv", "question,answer\nx,1\nwhat, then,2", "line 3: more cells"),
        ("a.csv", 'question,answer\n"x\ny",1\nz,', "line 4: 'answer' is empty"),
        ("a.csv", 'question,answer\n"x,1\ny,2', "line 2: unbalanced quotes"),
        ("a.csv", "question,answer\ncafé,1".encode("cp1252"), "data.encoding"),
        ("a.csv", "", "no rows"),
        ("a.csv", "question,answer\nx,1\ny,2", "more distinct rows"),
        ("a.csv", "question,answer,choices\nx,a,a or b", "line 2: write choices as"),
        ("a.jsonl", '{"question": "x", "answer": 1}\n\n{"question": ', "line 3: invalid JSON"),
        ("a.jsonl", '{"question": "x", "answer": [1, 2]}', "must be text"),
        ("a.jsonl", '{"question": "x", "answer": "z", "choices": ["a", "b"]}', "'z' is no choice"),
        ("a.jsonl", '{"question": "x", "answer": 1, "choices": ["a", "b"]}', "index0 or index1"),
        ("a.jsonl", '{"question": "x", "answer": "A", "choices": ["B", "A"]}', "text or letter"),
        ("a.xlsx", "PK", "save the questions as"),
    ],
)
def test_what_is_unclear_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message) as error:
        load(tmp_path / name)
    assert name in str(error.value) or "distinct" in message


@pytest.mark.parametrize("answers", [("x", "Y", "z"), ("A", "b", "(C)"), (0, 1, 2), (1, 2, 3)])
@pytest.mark.parametrize("cells", [['["x", "y", "z"]'], ["['x', 'y', 'z']"], ["x", "y", "z"]])
def test_ways_to_give_choices(tmp_path, answers, cells):
    columns = ["choices"] if len(cells) == 1 else ["A", "B", "C"]
    rows = [(f"q{index}", answer, *cells) for index, answer in enumerate(answers)]
    (tmp_path / "a.csv").write_text(table(rows, header=("question", "answer", *columns)))
    task = load(tmp_path / "a.csv", data__columns__choices=",".join(columns))
    assert [(e.answer, e.choices) for e in everything(task)] == [(key, ("x", "y", "z")) for key in "ABC"]
    assert task.style.grader is None


def test_questions_in_two_splits_leave_training_and_are_counted(tmp_path):
    records = [{"question": f"q {index}", "answer": "1"} for index in range(20)]
    train = planted.save(tmp_path / "train.jsonl", records + records[10:11])
    test = planted.save(tmp_path / "test.jsonl", [{"question": "Q  3", "answer": "1"}, records[4]])
    task = load(train, data__test=test)
    assert [len(task.splits[name]) for name in ("train", "validation", "test")] == [15, 3, 2]
    assert task.duplicates == 3


def test_worked_solutions_give_their_result(tmp_path):
    answers = ["2 + 2 = <<2+2=4>>4\n#### 4", "So \\boxed{4}.", "4"]
    file = planted.save(tmp_path / "a.jsonl", [{"question": str(i), "answer": a} for i, a in enumerate(answers)])
    assert [example.answer for example in everything(load(file, prompt__grader="maths"))] == ["4"] * 3


def test_prompt_settings(tmp_path):
    file = planted.save(tmp_path / "a.jsonl", RECORDS)
    style = load(
        file, prompt__template="<{question}>", prompt__stop=(), prompt__chat="on", prompt__max_new_tokens=900
    ).style
    assert (style.template, style.stop, style.chat, style.max_new_tokens) == ("<{question}>", (), True, 900)
