"""However a run is disturbed, the same command ends as an undisturbed one."""

import errno
import json
import os
import signal
import socket

import numpy as np
import pytest

from drllm_jax import main
from drllm_jax.search import sweep
from drllm_jax.storage import Folder
from drllm_jax.store.shipped import Selection
from tests import planted, tiny

SETTINGS = {
    "routing__methods": "gates,value,paper,fixed",
    "routing__ship": "gates",
    "data__max_train": 64,
    "data__max_validation": 24,
    "data__max_test": 32,
    "search__chunk_size": 16,
    "gates__min_steps": 8,
    "gates__max_steps": 8,
}


@pytest.fixture(scope="module")
def command(model, data):
    return lambda workdir: planted.command(model, data, workdir, **SETTINGS)


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    main.main(["main", *command(workdir := tmp_path_factory.mktemp("undisturbed"))])
    return workdir


def arrays(workdir, name):
    return Selection.read(Folder(workdir)).load(Folder(workdir), name).policy.arrays()


def assert_same(workdir, undisturbed):
    for name in ("search/labels.jsonl", "eval/predictions.jsonl", "export/model.safetensors"):
        assert (workdir / name).read_bytes() == (undisturbed / name).read_bytes(), name
    for name in ("gates", "paper"):
        np.testing.assert_equal(arrays(workdir, name), arrays(undisturbed, name))


def test_kill_9_in_search_and_in_training(command, undisturbed, tmp_path, capsys):
    for pattern, count in ((r"search/chunks/\w+\.jsonl$", 4), ("progress/gates", 4)):
        result = tiny.python("-m", "tests.disturbed", pattern, count, *command(tmp_path))
        assert result.returncode == -signal.SIGKILL, result.stderr
    main.main(["main", *command(tmp_path)])
    progress = capsys.readouterr().err
    assert "3/8" in progress and "0/8" not in progress.partition("gates, ")[2].partition("\n")[0]
    assert_same(tmp_path, undisturbed)


def test_a_full_disk_and_ctrl_c_again_and_again(command, undisturbed, tmp_path, monkeypatch):
    written, failed, fsync = [], set(), os.fsync

    def fail_at_new_files(descriptor):
        name = os.readlink(f"/proc/self/fd/{descriptor}")
        written.extend([name] * (str(tmp_path) in name and name not in written))
        if name in written[3::20] and name not in failed:
            failed.add(name)
            raise KeyboardInterrupt if len(failed) % 2 else OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_at_new_files)
    codes = set()
    for _ in range(40):
        try:
            main.main(["main", *command(tmp_path)])
            break
        except SystemExit as stopped:
            codes.add(stopped.code)
    assert codes == {130, "error: [Errno 28] No space left on device"} and len(failed) > 3
    assert_same(tmp_path, undisturbed)


def two_hosts(*command):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    flags = [f"--coordinator={address}", "--num_processes=2"]
    return [tiny.python(*command, *flags, f"--process_id={index}", wait=False, devices=2) for index in range(2)]


def verdicts(workdir):
    rows = planted.lines(workdir / "search/labels.jsonl")
    return [(row["id"], row["route"], [rollout["correct"] for rollout in row["rollouts"]]) for row in rows]


@pytest.fixture
def hosts():
    started = []
    yield started
    for host in started:
        host.kill()
        host.communicate()


def test_two_hosts_run_the_whole_pipeline(command, undisturbed, tmp_path, hosts):
    hosts += two_hosts("-m", "drllm_jax.main", *command(tmp_path))
    outputs = [host.communicate(timeout=400) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], "\n".join(stderr[-2000:] for _, stderr in outputs)
    assert "4x1" in outputs[0][0] and not outputs[1][0]
    assert all("search 5 routes" in stderr and "test: " in stderr for _, stderr in outputs)
    assert verdicts(tmp_path) == verdicts(undisturbed)
    # Saved with several devices and hosts, and restored here with one. The hosts sum in another order.
    for name, array in arrays(undisturbed, "gates").items():
        np.testing.assert_allclose(arrays(tmp_path, "gates")[name], array, atol=1e-3)
    ours, theirs = (json.loads((path / "eval/results.json").read_text())["custom"] for path in (tmp_path, undisturbed))
    assert ours["routed"]["accuracy"] == theirs["routed"]["accuracy"]


def test_two_hosts_resume_as_one(command, undisturbed, tmp_path, hosts, monkeypatch):
    flags = [*command(tmp_path), "--stages=search"]
    hosts += two_hosts("-m", "tests.disturbed", r"search/chunks/\w+\.jsonl$", 3, *flags)
    hosts[0].communicate(timeout=400)
    hosts[1].kill()
    hosts[1].wait()
    done = [row["id"] for file in (tmp_path / "search/chunks").glob("*.jsonl") for row in planted.lines(file)]
    assert 0 < len(done) < 64

    searched, search = [], sweep.search
    monkeypatch.setattr(sweep, "search", lambda *given: searched.extend(given[2]) or search(*given))
    main.main(["main", *flags])
    assert sorted(done + [question.id for question in searched]) == sorted(row[0] for row in verdicts(undisturbed))
    assert verdicts(tmp_path) == verdicts(undisturbed)
