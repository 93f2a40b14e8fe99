"""However a run is disturbed, the same command ends as an undisturbed one."""

import errno
import json
import os
import signal
import socket

import numpy as np
import pytest

from drllm_jax import main
from drllm_jax.evaluate.shipped import Selection
from drllm_jax.search import driver
from drllm_jax.storage import Folder
from tests import planted, tiny


def assert_same(workdir, finished):
    for name in ("search/labels.jsonl", "eval/results.json", "export/model.safetensors"):
        assert (workdir / name).read_bytes() == (finished / name).read_bytes(), name
    ours, theirs = (Selection.read(Folder(path)).load(Folder(path), "paper").policy for path in (workdir, finished))
    np.testing.assert_equal(ours.arrays(), theirs.arrays())


def test_kill_9_in_every_stage(model, data, finished, tmp_path):
    command = planted.command(model, data, tmp_path)
    for pattern, count in (
        ("search/chunks", 5),
        (r"progress/\d\.json", 2),
        ("eval/trials", 4),
        ("export/tokenizer", 1),
    ):
        result = tiny.python("-m", "tests.disturbed", pattern, count, *command)
        assert result.returncode == -signal.SIGKILL, result.stderr
    assert not (tmp_path / "export/config.json").exists()
    main.main(["main", *command])
    assert_same(tmp_path, finished)


def test_a_full_disk_and_ctrl_c_again_and_again(model, data, finished, tmp_path, monkeypatch):
    written, failed, fsync = [], set(), os.fsync

    def fail_at_new_files(descriptor):
        name = os.readlink(f"/proc/self/fd/{descriptor}")
        written.extend([name] * (str(tmp_path) in name and name not in written))
        if name in written[3::14] and name not in failed:
            failed.add(name)
            raise KeyboardInterrupt if len(failed) % 2 else OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_at_new_files)
    codes = set()
    for _ in range(40):
        try:
            main.main(["main", *planted.command(model, data, tmp_path)])
            break
        except SystemExit as stopped:
            codes.add(stopped.code)
    assert codes == {130, "error: [Errno 28] No space left on device"} and len(failed) > 5
    assert_same(tmp_path, finished)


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


def test_two_hosts_run_the_whole_pipeline(model, data, finished, tmp_path, hosts):
    hosts += two_hosts("-m", "drllm_jax.main", *planted.command(model, data, tmp_path))
    outputs = [host.communicate(timeout=400) for host in hosts]
    assert [host.returncode for host in hosts] == [0, 0], "\n".join(stderr[-2000:] for _, stderr in outputs)
    assert "mesh 4x1" in outputs[0][0] and "Routing" not in outputs[1][0]
    assert all("search 5 routes" in stderr and "test: " in stderr for _, stderr in outputs)
    assert verdicts(tmp_path) == verdicts(finished)
    ours, theirs = (json.loads((path / "eval/results.json").read_text())["custom"] for path in (tmp_path, finished))
    assert ours["routed"] == theirs["routed"]
    # Saved with several devices and hosts, and restored here with one.
    assert Selection.read(Folder(tmp_path)).load(Folder(tmp_path), "paper").policy.num_layers == 4


def test_two_hosts_resume_as_one(model, data, finished, tmp_path, hosts, monkeypatch):
    command = [*planted.command(model, data, tmp_path), "--stages=search"]
    hosts += two_hosts("-m", "tests.disturbed", "search/chunks", 4, *command)
    hosts[0].communicate(timeout=400)
    hosts[1].kill()
    hosts[1].wait()
    done = [row["id"] for file in (tmp_path / "search/chunks").glob("*.jsonl") for row in planted.lines(file)]
    assert 0 < len(done) < 260

    searched, search_chunk = [], driver.search_chunk
    monkeypatch.setattr(driver, "search_chunk", lambda *given: searched.extend(given[2]) or search_chunk(*given))
    main.main(["main", *command])
    assert sorted(done + [question.id for question in searched]) == sorted(row[0] for row in verdicts(finished))
    assert verdicts(tmp_path) == verdicts(finished)
