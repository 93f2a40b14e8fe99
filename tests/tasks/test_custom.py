import gzip
import json

import datasets
import pyarrow.parquet
import pytest

from drllm_jax.errors import InputError
from drllm_jax.tasks.graders import Exact, Maths, Reply
from tests.tasks import files
from tests.tasks.files import everything, load, save

ROWS = [
    ("Agent's number, please?", "007"),
    ('Price of "tea"; in €?', "1.50"),
    ("Größe {question}\nvon 東京?", "groß"),
    ("Nothing?", "None"),
    ("Sodium?", "NA"),
]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]


def table(rows=ROWS, header=("question", "answer"), **options):
    return files.table(rows, header, **options)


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
    "columns.json": json.dumps({key: dict(enumerate(row[key] for row in RECORDS)) for key in RECORDS[0]}),
    "table.txt": table(),
    "packed.csv.gz": table(),
    "packed.jsonl.gz": JSON_LINES,
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes((gzip.compress if name.endswith(".gz") else bytes)(FILES[name].encode()))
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
        ("a.csv", "english,french\nthe cat,le chat\nthe dog,le chien", "question=NAME .* and .*answer=NAME"),
        ("a.csv", "text,topic,sentiment\nx,a,b", r"columns.answer=NAME \(perhaps sentiment or topic\)"),
        ("a.csv", "text,score\nx,0.1\ny,0.2", "answer=NAME, or --config.prompt.grader=perplexity"),
        ("a.csv", "text,dump,size\nw,a,1\nx,a,2\ny,b,3\nz,b,4", r"answer=NAME \(perhaps dump\), or"),
        ("a.csv", "a fine film,good\nno fun,bad\nsee it,good", "no header"),
        ("a.csv", "question,one,other,answer\nx,a,b,A\ny,c,d,B", "columns.choices=one,other"),
        ("a.csv", 'question,choices,answer\nx,"1,500, 2,500",B', "line 2: write choices as"),
        ("a.csv", 'question,choices,answer\nx,"[1,500, 2,500]",B', "line 2: write choices as"),
        ("a.csv", "question,choices,answer\nx,{},y", "line 2: expected 2 or more choices"),
        ("a.csv", 'question,answer\nInches?,"\nPeru?,Lima\nDisk?,3.5"', "line 2: a lone quote joins 3 rows"),
        ("a.csv.gz", "question,answer", "cannot unpack"),
        ("a.jsonl", '{"text": "x", "label": ["a", "b"]}', "one option must be right"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "x"}]}', "line 1: a conversation needs"),
        ("a.jsonl", '{"messages": [{"role": "tool", "content": "x"}]}', "line 1: .*not 'tool'"),
        ("a.csv", "question,answer,Answer\nx,1,2", "more than one column 'answer'"),
        ("a.csv", "question,answer\nx,1\nwhat, then,2", "line 3: more cells"),
        ("a.csv", 'question,answer\n"x\ny",1\nz,', "line 4: 'answer' is empty"),
        ("a.csv", 'question,answer\n"x,1\ny,2', "line 2: unbalanced quotes"),
        ("a.csv", "question,answer\ncafé,1".encode("cp1252"), "data.encoding"),
        ("a.csv", "", "no rows"),
        ("a.csv", "question,answer\nx,1\ny,2", "more distinct rows"),
        ("a.csv", "question,answer,choices\nx,a,a or b", "line 2: write choices as"),
        ("a.jsonl", '{"question": "x", "answer": 1}\n\n{"question": ', "line 3: invalid JSON"),
        ("a.jsonl", '{"question": "x", "answer": {"a": 1}}', "must be text"),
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
@pytest.mark.parametrize(
    "cells",
    [['["x", "y", "z"]'], ["['x', 'y', 'z']"], ["['x' 'y'\n 'z']"], ['["(A) x", "(B) y", "(C) z"]'], ["x", "y", "z"]],
)
def test_ways_to_give_choices(tmp_path, answers, cells):
    columns = ["choices"] if len(cells) == 1 else ["A", "B", "C"]
    rows = [(f"q{index}", answer, *cells) for index, answer in enumerate(answers)]
    (tmp_path / "a.csv").write_text(table(rows, header=("question", "answer", *columns)))
    task = load(tmp_path / "a.csv", data__columns__choices=",".join(columns))
    assert [(e.answer, e.choices) for e in everything(task)] == [(key, ("x", "y", "z")) for key in "ABC"]
    assert task.style.grader is None


def test_questions_in_two_splits_leave_training_and_are_counted(tmp_path):
    records = [{"question": f"q {index}", "answer": "1"} for index in range(20)]
    train = save(tmp_path / "train.jsonl", records + records[10:11])
    test = save(tmp_path / "test.jsonl", [{"question": "Q  3", "answer": "1"}, records[4]])
    task = load(train, data__test=test)
    assert [len(task.splits[name]) for name in ("train", "validation", "test")] == [15, 3, 2]
    assert task.duplicates == 3


def only(tmp_path, record, **fields):
    """The task of a file whose rows differ only in their question's end."""
    name = next(iter(record))
    task = load(save(tmp_path / "a.jsonl", [record | {name: f"{record[name]}{i}"} for i in range(3)]), **fields)
    return task, everything(task)[0]


@pytest.mark.parametrize(
    "rows",
    [
        [("Which mark means inches?", '"'), ("Who wrote Faust?", "Goethe"), ("How wide is a floppy?", '3.5"')],
        [('"Hamlet" was written by whom?', "Shakespeare"), ("b", "c"), ("d", "e")],
        [("Which play?", '"Hamlet"'), ("b", "c"), ("d", "e")],
    ],
)
def test_quotes_in_tsv(tmp_path, rows):
    (tmp_path / "typed.tsv").write_text("".join(f"{q}\t{a}\n" for q, a in [("question", "answer"), *rows]))
    (tmp_path / "saved.tsv").write_text(table(rows, delimiter="\t"))
    for name in ("typed.tsv", "saved.tsv"):
        assert [(e.question, e.answer) for e in everything(load(tmp_path / name))] == sorted(rows)


@pytest.mark.parametrize(
    ("given", "choices", "answer"),
    [
        ({"A": "x", "B": "y", "C": None, "answer": "B"}, ("x", "y"), "B"),
        ({"Option_1": "x", "Option_2": "y", "answer": 2}, ("x", "y"), "B"),
        ({"options": {"b": "y", "a": "x"}, "answer": "a"}, ("y", "x"), "B"),
        ({"choices": {"text": ["x", "y"], "label": None}, "answer": "y"}, ("x", "y"), "B"),
        ({"choices": [{"label": "P", "text": "x"}, {"label": "Q", "text": "y"}], "answerKey": "Q"}, ("x", "y"), "B"),
        ({"choices": "['free', 1.50, '2,500']", "answer": "1.50"}, ("free", "1.50", "2,500"), "B"),
        ({"choices": ["x", "y", "x"], "answer": "C"}, ("x", "y"), "A"),
        ({"choices": [f"c{i}" for i in range(40)], "answer": "c27"}, tuple(f"c{i}" for i in range(40)), "AB"),
        ({"a": 3, "b": 4, "answer": 7}, (), "7"),
    ],
)
def test_layouts_of_choices(tmp_path, given, choices, answer):
    _, example = only(tmp_path, {"question": "q"} | given)
    assert (example.choices, example.answer) == (choices, answer)


def test_typed_answers_accept_their_usual_spellings(tmp_path):
    single = pyarrow.array([0.1, 18.0, 2.5], pyarrow.float32())
    pyarrow.parquet.write_table(pyarrow.table({"question": list("abc"), "answer": single}), tmp_path / "a.parquet")
    assert [example.answer for example in everything(load(tmp_path / "a.parquet"))] == ["0.1", "18", "2.5"]
    values = {"18": 18.0, "0.00001": 1e-5, "True": True, "true": True, "0": 0, str(2**70): 2**70}
    records = [{"question": f"q{index}", "answer": value} for index, value in enumerate(values.values())]
    for reply, example in zip(values, everything(load(save(tmp_path / "a.jsonl", records))), strict=True):
        assert "correct" in [Exact().grade(Reply(reply, "stop"), gold) for gold in (example.answer, *example.accepted)]


@pytest.mark.parametrize(
    "given",
    [
        {"answer": ["NYC", "New York"]},
        {"answers": "['NYC', 'New York']"},
        {"answers": {"text": ["NYC", "New York", "NYC"], "answer_start": [1, 2, 3]}},
        {"answer": "NYC", "aliases": ["New York"]},
        {"answer": {"value": "NYC", "aliases": ["New York"]}},
    ],
)
def test_answer_lists(tmp_path, given):
    task, example = only(tmp_path, {"question": "q"} | given)
    assert (example.answer, example.accepted, task.style.grader) == ("NYC", ("New York",), Exact())


def test_a_list_in_text_is_one_answer_unless_the_column_is_plural(tmp_path):
    assert only(tmp_path, {"question": "q", "answer": "[1, 2]"})[1].answer == "[1, 2]"


@pytest.mark.parametrize(
    ("given", "answer", "solution"),
    [
        ({"answer": "2 + 2 = <<2+2=4>>4\n#### 4"}, "4", "2 + 2 = 4\nThe answer is \\boxed{4}."),
        ({"answer": "So \\boxed{4}."}, "4", "So \\boxed{4}."),
        ({"solution": "Either \\boxed{2} or \\boxed{9}."}, "2, 9", "Either \\boxed{2} or \\boxed{9}."),
        ({"solution": "Twice 2.", "answer": 4}, "4", "Twice 2.\nThe answer is \\boxed{4}."),
        ({"answer": "#### -6"}, "-6", ""),
    ],
)
def test_worked_solutions_are_taught_and_graded_by_their_result(tmp_path, given, answer, solution):
    task, example = only(tmp_path, {"problem": "q"} | given)
    assert (example.answer, example.solution, task.style.grader) == (answer, solution, Maths(final=True))


def test_exact_grading_takes_a_solutions_result_and_teaches_only_that(tmp_path):
    _, example = only(tmp_path, {"question": "q", "answer": "2 + 2\n#### 4"}, prompt__grader="exact")
    assert (example.answer, example.solution) == ("4", "")


def test_columns_that_make_one_question(tmp_path):
    assert only(tmp_path, {"input": "b", "instruction": "a", "output": "c"})[1].question == "a\nb0"
    record = {"question": "b", "context": "a", "answer": "c"}
    task, example = only(tmp_path, record)
    assert example.question == "b0" and "not used: 'context'" in task.notes[1]
    assert only(tmp_path, record, data__columns__question="context,question")[1].question == "a\nb0"


def chat(*turns):
    return [{"role": role, "content": text} for role, text in turns]


HISTORY = (("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"))
SHAREGPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.mark.parametrize(
    "form",
    [
        lambda turns: {"messages": chat(*turns)},
        lambda turns: {"messages": json.dumps(chat(*turns, ("user", "Thanks")))},
        lambda turns: {"messages": chat(*((role, [{"type": "text", "text": text}]) for role, text in turns))},
        lambda turns: {"prompt": chat(*turns[:-1]), "completion": chat(turns[-1])},
        lambda turns: {"conversations": [{"from": SHAREGPT[role], "value": text} for role, text in turns]},
    ],
)
def test_chats(tmp_path, form):
    records = [form([*HISTORY, ("user", f"q{i}"), ("assistant", f"a{i}")]) for i in range(3)]
    task = load(save(tmp_path / "a.jsonl", records), chat=True)
    assert [(e.history, e.question, e.answer) for e in everything(task)] == [
        (HISTORY[1:], f"q{i}", f"a{i}") for i in range(3)
    ]
    assert (task.style.template, task.style.chat, task.style.system) == ("{question}", True, "Be brief.")


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (lambda i: str(i), "generated"),
        (lambda i: ("yes", "no")[i % 2], "labels"),
        (lambda i: f"Sure, I have moved it to room {i}.", "text"),
    ],
)
def test_replies_decide_how_they_are_measured(tmp_path, reply, kind):
    records = [{"prompt": f"q{index}", "completion": f" {reply(index)}"} for index in range(20)]
    style = load(save(tmp_path / "a.jsonl", records)).style
    assert (style.kind, style.template) == (kind, "{question}")


def test_an_answer_column_is_generated_however_few_its_values(tmp_path):
    file = save(tmp_path / "a.jsonl", [{"question": f"q{i}", "answer": ("yes", "no")[i % 2]} for i in range(40)])
    assert load(file).style.grader == Exact()
    assert load(file, prompt__grader="likelihood").style.labels == ("no", "yes")


@pytest.mark.parametrize("word", ["word{} ", "Sentence {}. ", "東京{}"])
def test_plain_text_is_cut_into_passages_without_loss(tmp_path, word):
    text = "".join(map(word.format, range(2000)))
    (tmp_path / "a.txt").write_text(text, "utf-8")
    for file in (tmp_path / "a.txt", save(tmp_path / "a.jsonl", [{"id": 1, "text": text}])):
        task = load(file)
        passages = [e.answer for e in sorted(everything(task), key=lambda e: int(e.id.rpartition(".")[2]))]
        assert task.style.kind == "text" and max(len(passage.encode()) for passage in passages) <= 512
        assert (" " * word.endswith(" ")).join(passages) == text.strip()


def test_prompt_settings(tmp_path):
    file = save(tmp_path / "a.jsonl", RECORDS)
    style = load(
        file, prompt__template="<{question}>", prompt__stop=(), prompt__chat="on", prompt__max_new_tokens=900
    ).style
    assert (style.template, style.stop, style.chat, style.max_new_tokens) == ("<{question}>", (), True, 900)
