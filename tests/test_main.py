"""Bad input ends in a line that names the cause, before any weights load."""

import importlib
import shutil

import pytest

from drllm_jax import config, main
from drllm_jax.model import convert
from tests import planted, tiny


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.data.max_trian=3", "did you mean data.max_train"),
        ("--config.train.epochs=many", "many"),
        ("--config.train.epochs=0", "train.epochs must be at least 1"),
        ("--config.data.max_test=-1", "data.max_test must be at least 0"),
        ("--config.routing.budget=95", "between 0.1 and 1"),
        ("--config.routing.budget=0.1", "less than one"),
        ("--config.routing.knob=0", "routing.ship=paper"),
        ("--config.model.dtype=float16", "model.dtype must be one of"),
        ("--config.data.tasks=arc", "arc_easy"),
        ("--config.data.train=nowhere.csv", "no file nowhere.csv"),
        ("--config.data.columns.answer=gold", "no column 'gold'"),
        ("--config.prompt.template=Q:", "{question}"),
        ("--config.prompt.grader=maths", "does not suit rows with choices"),
        ("--config.prompt.grader=nowhere:grade", "cannot import"),
        ("--config.prompt.max_tokens=5", "the limit is 5"),
        ("--config.mesh.model=4", "does not fit"),
        ("--config.export.route=11", "4 layers"),
        ("--stages=serach", "no stage 'serach'"),
        ("--stages=train", "run the search stage first"),
        ("--wrokdir=a", "wrokdir"),
        ("stray", "unexpected arguments"),
    ],
)
def test_bad_input(model, data, tmp_path, monkeypatch, flag, message):
    monkeypatch.setattr(convert, "load", lambda *_: pytest.fail("loaded weights"))
    with pytest.raises(SystemExit) as stopped:
        main.main(["main", *planted.command(model, data, tmp_path), flag])
    assert stopped.value.code.startswith("error: ") and message in stopped.value.code and "\n" not in stopped.value.code


@pytest.mark.parametrize(
    ("name", "message"), [("quick", "shipped configs are custom, paper"), ("paper:gpt", "llama-3.2-3b")]
)
def test_unknown_configs(name, message):
    result = tiny.python("-m", "drllm_jax.main", f"--config={name}", "--workdir=unused")
    assert result.returncode == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("name", ["quickstart", "smollm2_arithmetic", "smollm2_arc", "paper", "custom"])
def test_shipped_configs_are_valid(name):
    shipped = importlib.import_module(f"configs.{name}").get_config()
    config.validate(shipped)
    assert shipped.routing.ship == ("paper" if name == "paper" else "auto")


def test_every_field_is_documented():
    manual = (tiny.ROOT / "docs/configuration.md").read_text()
    assert [
        name for name in config.flatten(config.default()) if f"`{name}`" not in manual and "max_labels" not in name
    ] == []


def test_a_dry_run_needs_only_the_config(model, tmp_path, capsys):
    shutil.copy(f"{model}/config.json", tmp_path)
    tiny.edit_config(tmp_path, hidden_size=1024, head_dim=256, intermediate_size=4096, vocab_size=32768)
    flags = [
        f"--config.model.name={tmp_path}",
        "--config.model.dtype=float32",
        "--config.search.method=sweep",
    ]
    main.main(["main", "--config", "smollm2_arithmetic", "--dry_run", *flags])
    output = capsys.readouterr().out
    assert "0.48 GiB of weights" in output and "49500 search rollouts" in output
    main.main(["main", "--config=paper", "--dry_run", *flags[:2], "--config.mesh.model=4"])
    output = capsys.readouterr().out
    assert "0.12 GiB of weights" in output and "51000 search rollouts" in output
