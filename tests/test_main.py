"""Bad input ends in a line that names the cause, before any weights load."""

import os
import subprocess
import sys

import jax
import pytest

from drllm_jax import config, main, pipeline
from drllm_jax.errors import InputError
from drllm_jax.model import convert
from drllm_jax.store import hosts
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
        ("--stages=train --config.routing.methods=value", "run the search stage first"),
        ("--wrokdir=a", "wrokdir"),
        ("stray", "unexpected arguments"),
    ],
)
def test_bad_input(model, data, tmp_path, monkeypatch, flag, message):
    monkeypatch.setattr(convert, "load", lambda *_, **__: pytest.fail("loaded weights"))
    with pytest.raises(SystemExit) as stopped:
        main.main(["main", *planted.command(model, data, tmp_path), *flag.split()])
    assert stopped.value.code.startswith("error: ") and message in stopped.value.code and "\n" not in stopped.value.code


@pytest.mark.parametrize(
    ("name", "message"), [("quick", "shipped configs are custom, paper"), ("paper:gpt", "llama-3.2-3b")]
)
def test_unknown_configs(name, message):
    result = tiny.python("-m", "drllm_jax.main", f"--config={name}", "--workdir=unused")
    assert result.returncode == 1 and message in result.stderr and len(result.stderr.splitlines()) == 1


OWN_CONFIG = """
import dataclasses, pathlib
from drllm_jax.config import default

@dataclasses.dataclass
class Sizes:
    test: "int"

def get_config(size):
    config = default()
    config.data.max_test = Sizes(int(size)).test
    config.model.name = str(pathlib.Path(__file__).with_name("model"))
    return config
"""


def test_a_users_config_takes_an_argument_and_overrides(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(OWN_CONFIG)
    runs = []
    monkeypatch.setattr(pipeline, "execute", lambda settings, *_: runs.append(settings))
    main.main(["main", "--config", f"{tmp_path}/mine.py:77", "--config.data.max_train=88", "--workdir=unused"])
    assert (runs[0].data.max_test, runs[0].data.max_train, runs[0].model.name) == (77, 88, str(tmp_path / "model"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "must define get_config"),
        ("def get_config(): pass", "returns a ConfigDict"),
        ("def get_config(:", "mine.py, line 1"),
        ("def get_config(): open('absent.txt')", "absent.txt"),
    ],
)
def test_a_broken_config(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(SystemExit, match=message):
        main.main(["main", f"--config={tmp_path}/mine.py", "--workdir=unused"])


@pytest.mark.parametrize("name", ["quickstart", "smollm2_arithmetic", "smollm2_arc", "paper", "custom"])
def test_shipped_configs_are_valid(name):
    shipped = config.load(name)
    config.validate(shipped)
    assert shipped.routing.ship == ("paper" if name == "paper" else "auto")


def test_every_field_is_documented():
    manual = (tiny.ROOT / "docs/configuration.md").read_text()
    assert [
        name for name in config.flatten(config.default()) if f"`{name}`" not in manual and "max_labels" not in name
    ] == []


def test_fetching_loads_no_weights_and_writes_no_workdir(model, data, tmp_path, capsys):
    command = ["main", *planted.command(model, data, tmp_path / "run"), "--fetch"]
    main.main(command)
    assert str(model) in capsys.readouterr().out and not (tmp_path / "run").exists()
    with pytest.raises(SystemExit, match=r"no file nowhere\.csv"):
        main.main([*command, "--config.data.train=nowhere.csv"])


@pytest.fixture
def joined(monkeypatch):
    """Runs the command as one of two hosts, with a stand-in for JAX's service, and gives what happened in order."""
    events = []
    monkeypatch.delenv("JAX_COORDINATOR_BIND_ADDRESS", raising=False)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: events.append(options))
    monkeypatch.setattr(pipeline, "execute", lambda *_: events.append("work"))
    monkeypatch.setattr(hosts, "barrier", lambda: events.append("wait"))

    def run(coordinator, process=0):
        flags = [f"--coordinator={coordinator}", "--num_processes=2", f"--process_id={process}"]
        main.main(["main", "--config=quickstart", "--workdir=unused", *flags])
        return events

    return run


@pytest.mark.parametrize(
    ("coordinator", "is_bound"),
    [("127.0.0.1:80", True), ("[::1]:80", True), ("localhost:80", True), ("a.invalid:80", False)],
)
def test_the_coordinator_is_never_bound_to_a_machines_name(joined, coordinator, is_bound):
    assert joined(coordinator)[0] == {
        "cluster_detection_method": "deactivate",
        "coordinator_bind_address": coordinator if is_bound else None,
    }


def test_hosts_wait_for_each_other_before_jax_shuts_down(joined):
    assert joined("127.0.0.1:80", process=1)[1:] == ["work", "wait"]


def test_a_failing_host_does_not_wait(joined, monkeypatch, capsys):
    def fail(*_):
        raise InputError("the disk is full")

    statuses = []
    monkeypatch.setattr(pipeline, "execute", fail)
    monkeypatch.setattr(main.os, "_exit", statuses.append)
    assert "wait" not in joined("127.0.0.1:80")
    assert statuses == [1] and capsys.readouterr().err == "error: the disk is full\n"


@pytest.mark.parametrize(
    ("coordinator", "process", "message"), [("localhost", 0, "HOST:PORT"), ("localhost:80", 2, "below 2")]
)
def test_bad_hosts(joined, coordinator, process, message):
    with pytest.raises(SystemExit, match=message):
        joined(coordinator, process)


def test_the_terminal_shows_any_text_and_no_library_noise():
    script = """if True:
        import logging
        from drllm_jax.errors import plain_errors
        with plain_errors():
            import huggingface_hub.utils.logging
            logging.basicConfig(level=logging.INFO)
            logging.getLogger("httpx").info("HTTP Request: GET")
            logging.getLogger("huggingface_hub.utils").warning("unauthenticated requests")
            logging.getLogger("jax").warning("a GPU may be present")
            print("caf\\u00e9")
    """
    environment = {name: value for name, value in os.environ.items() if "VERBOS" not in name}
    environment["PYTHONIOENCODING"] = "ascii"
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("caf\\xe9\n", "WARNING:jax:a GPU may be present\n")
