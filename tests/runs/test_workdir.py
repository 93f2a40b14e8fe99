"""Stored work that is stale or damaged is redone, or refused with a way out."""

import shutil
import sys

import filelock
import pytest

from drllm_jax import RoutedLM, pipeline, routes
from drllm_jax.errors import InputError
from drllm_jax.methods import value
from drllm_jax.runs.run import Run
from drllm_jax.search import driver
from drllm_jax.storage import Folder
from drllm_jax.store import keys
from drllm_jax.store.shipped import Selection
from tests import planted
from tests.store.test_chunks import CHANGES


@pytest.fixture
def workdir(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def identities(workdir):
    selection = Selection.read(Folder(workdir))
    return selection.evidence, selection.checkpoints


def edit_code(monkeypatch, ending):
    """As if a module's source had changed. A package's digest covers all of its modules."""
    syntax, package = keys._syntax, ending.partition("/")[0] + "/__init__.py"
    monkeypatch.setattr(keys, "_syntax", lambda file: syntax(file) + "edited" * file.endswith((ending, package)))


def test_a_search_is_neither_reused_nor_lost_under_other_inputs(model, data, workdir, tmp_path):
    before = contents(workdir)
    edited = planted.save(tmp_path / "b.jsonl", [row | {"answer": row["choices"][0]} for row in planted.lines(data)])
    changed = {name: shutil.copytree(model, tmp_path / name) for name in ("weights", "stop tokens")}
    for name, folder in changed.items():
        CHANGES[name](folder)
    for config, cause in (
        (planted.config(str(changed["weights"]), data), "model"),
        (planted.config(str(changed["stop tokens"]), data), "tokeniser"),
        (planted.config(model, edited), "questions"),
        (planted.config(model, data, prompt__template="Q: {question}"), "questions"),
        (planted.config(model, data, search__method="sweep"), r"search\.method"),
    ):
        with pytest.raises(InputError, match=f"other settings: {cause}.*or delete"):
            pipeline.execute(config, str(workdir))
    assert contents(workdir) == before


def test_without_its_search_a_workdir_serves_another_model_as_a_fresh_one_does(model, data, tmp_path):
    def train(name, workdir):
        config = planted.config(name, data, routing__methods="value", data__max_train=32, data__max_validation=16)
        pipeline.execute(config, str(tmp_path / workdir), ["search", "train"])
        return identities(tmp_path / workdir), (tmp_path / workdir / "search/labels.jsonl").read_bytes()

    other = shutil.copytree(model, tmp_path / "other")
    CHANGES["settings"](other)
    first = train(model, "used")
    shutil.rmtree(tmp_path / "used/search")
    assert train(str(other), "used") == train(str(other), "fresh") != first


def test_an_edit_to_what_a_grader_imports_is_noticed(model, tmp_path, monkeypatch):
    (tmp_path / "own_rule.py").write_text("LIMIT = 1\n")
    (tmp_path / "own_grader.py").write_text("import own_rule\ndef grade(a, b):\n    return len(a) > own_rule.LIMIT\n")
    monkeypatch.syspath_prepend(tmp_path)
    data = planted.save(tmp_path / "a.jsonl", [{"question": "red " * n, "answer": f"a{n}"} for n in range(1, 9)])
    config = planted.config(model, data, prompt__grader="own_grader:grade")
    before = Run(config, str(tmp_path / "run"))
    before.keep_search(list)
    code = before.training_code
    (tmp_path / "own_rule.py").write_text("LIMIT = 20\n")
    for name in ("own_rule", "own_grader"):
        monkeypatch.delitem(sys.modules, name)
    assert Run(config, str(tmp_path / "run")).training_code != code
    with pytest.raises(InputError, match="other settings: grader"):
        pipeline.execute(config, str(tmp_path / "run"))


def test_after_an_edit_to_a_method_only_training_starts_anew(model, data, workdir, monkeypatch):
    before, config = Selection.read(Folder(workdir)), planted.config(model, data)
    edit_code(monkeypatch, "methods/value.py")
    monkeypatch.setattr(value, "THRESHOLD", 10.0)
    monkeypatch.setattr(driver, "run", lambda *_: pytest.fail("searched again"))
    pipeline.execute(config, str(workdir), ["export"])
    assert Selection.read(Folder(workdir)) == before

    pipeline.execute(config, str(workdir), ["search", "train"])
    after = Selection.read(Folder(workdir))
    prompts = [row["prompt"] for row in planted.lines(workdir / "search/labels.jsonl")[:16]]
    assert set(RoutedLM.from_run(workdir, routers="value").route(prompts)) == {routes.dense(4)}
    assert after.evidence["value"]["fixed"] == 0 and after.checkpoints["paper"] == before.checkpoints["paper"]
    assert not any((workdir / name).exists() for name in ("report.html", f"routers/{before.checkpoints['value']}"))


def test_after_an_edit_to_the_search_only_its_own_stage_starts_anew(model, data, workdir, monkeypatch):
    edit_code(monkeypatch, "search/mcts.py")
    run, searched = Run(planted.config(model, data), str(workdir)), []
    assert len(run.findings.questions) == 260
    for _ in range(2):
        run.keep_search(lambda: searched.append(1) or [])
    assert searched == [1]


def test_damaged_work_is_named_and_redone(model, data, finished, workdir, capsys):
    config, routed = planted.config(model, data), Selection.read(Folder(workdir)).checkpoints["routed"]
    patterns = ("search/chunks/*.jsonl", "routers/features/*.npy", "routers/fitted/value-*.json")
    damaged = [min(workdir.glob(pattern)) for pattern in patterns]
    damaged += [workdir / name for name in ("config.json", "search/labels.jsonl", f"routers/{routed}.json")]
    for file in damaged:
        file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(InputError, match=r"damaged.*run the train stage"):
        RoutedLM.from_run(workdir)
    pipeline.execute(config, str(workdir), ["search", "train"])
    warnings = capsys.readouterr().err
    assert all(f"{file} is damaged" in warnings for file in damaged)
    assert identities(workdir) == identities(finished) and RoutedLM.from_run(workdir).policy
    assert (workdir / "search/labels.jsonl").read_bytes() == (finished / "search/labels.jsonl").read_bytes()

    for name in ("routers/selection.json", "search/identity.json"):
        (workdir / name).write_text("{}")
    pipeline.execute(config, str(workdir), ["search", "train"])
    assert identities(workdir) == identities(finished)


def test_a_moved_model_is_recorded(model, data, workdir, tmp_path):
    moved = shutil.copytree(model, tmp_path / "moved").resolve()
    pipeline.execute(planted.config(str(moved), data, export__format="routers"), str(workdir), ["train", "export"])
    assert (workdir / "report.html").exists()
    for lm in (RoutedLM.from_run(workdir), RoutedLM.from_pretrained(workdir / "export")):
        assert lm.replicas.source.folder == moved


@pytest.mark.parametrize(("change", "cause"), [("weights", "model"), ("template", "tokeniser")])
def test_routers_refuse_a_changed_model(model, finished, tmp_path, change, cause):
    CHANGES[change](folder := shutil.copytree(model, tmp_path / "model"))
    with pytest.raises(InputError, match=f"made for another {cause}"):
        RoutedLM.from_run(finished, base=folder)


def test_busy_and_foreign_folders_are_refused(model, data, tmp_path):
    config = planted.config(model, data)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="another run"):
        pipeline.execute(config, str(tmp_path))
    (tmp_path / "eval").mkdir()
    with pytest.raises(InputError, match="not a run's folder"):
        pipeline.execute(config, str(tmp_path))
    for text, message in (("{}", "not a run's"), ("// mine", "choose another --workdir")):
        (tmp_path / "config.json").write_text(text)
        with pytest.raises(InputError, match=message):
            pipeline.execute(config, str(tmp_path))
        assert (tmp_path / "config.json").read_text() == text
