import datasets
import pytest

from drllm_jax.errors import InputError
from tests.tasks.files import everything, load, table


def write(tmp_path, labels, header=("text", "label"), name="a.csv", each=10):
    rows = [(f"{name} text {kind:03} {index}", label) for kind, label in enumerate(labels) for index in range(each)]
    (tmp_path / name).write_text(table(rows, header))
    return str(tmp_path / name)


@pytest.mark.parametrize(
    "header", [("text", "label"), ("Sentence", "CATEGORY"), ("question", "intent"), ("said", "mood")]
)
def test_the_file_alone_is_enough(tmp_path, header):
    task = load(write(tmp_path, ["good", "bad"], header), chat=True)
    assert (task.style.kind, task.style.labels, task.style.chat) == ("labels", ("bad", "good"), False)
    assert task.style.template == "Labels: bad, good\n\nText: {question}\nLabel:"
    assert [example.answer for example in everything(task)] == ["good"] * 10 + ["bad"] * 10


def test_many_classes_in_a_sorted_file(tmp_path):
    names = tuple(f"class_{index:02}" for index in range(77))
    task = load(write(tmp_path, names, each=20), data__max_train=400)
    assert task.style.labels == names and task.style.template == "Text: {question}\nLabel:"
    assert all(len({example.answer for example in part}) > 65 for part in task.splits.values())


@pytest.mark.parametrize(
    ("codes", "listed", "names"),
    [
        (["0", "1"], "bad,good", ["bad", "good"]),
        (["10", "-1", "2.0"], "low, mid, high", ["high", "low", "mid"]),
        (["0", "2"], "a,b,c", ["a", "c"]),
        (["pos", "neg", "meh"], "neg=bad,pos=good,meh=bad", ["good", "bad", "bad"]),
        (["good", "bad"], "good,bad", ["good", "bad"]),
        (["Good", "Good", "good.", "bad"], "", ["Good", "Good", "Good", "bad"]),
        (["1.0", "0.0"], "", ["1", "0"]),
    ],
)
def test_names(tmp_path, codes, listed, names):
    task = load(write(tmp_path, codes), data__labels=listed)
    assert [example.answer for example in everything(task)][::10] == names
    assert set(task.style.labels) >= set(names)


@pytest.mark.parametrize(
    ("codes", "listed", "message"),
    [
        (["0", "1", "2"], "bad,good", "0=NAME,1=NAME,2=NAME"),
        (["1", "2"], "a,b,c", "1=NAME,2=NAME"),
        (["pos", "neg"], "good,bad", "neg=NAME,pos=NAME"),
        (["0", "1"], "0=bad", "'1' has no name"),
        (["same"], "", "nothing to tell apart"),
    ],
)
def test_names_that_do_not_fit(tmp_path, codes, listed, message):
    with pytest.raises(InputError, match=message):
        load(write(tmp_path, codes), data__labels=listed)


def test_a_test_file_with_other_codes_is_refused(tmp_path):
    with pytest.raises(InputError, match="the test file has labels such as '0'"):
        load(write(tmp_path, ["bad", "good"]), data__test=write(tmp_path, ["0", "1"], name="b.csv"))


def test_names_that_a_data_set_brings(tmp_path, monkeypatch):
    rows = datasets.Dataset.from_dict({"text": list("abcdef"), "label": [1, 0] * 3})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    rows.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: rows)
    for location in (tmp_path / "a.parquet", "hub:me/set"):
        assert [example.answer for example in everything(load(location))] == ["yes", "no"] * 3
