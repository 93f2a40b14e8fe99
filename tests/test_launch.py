"""The launch scripts, against stand-ins that record how they were called."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests import tiny

AWKWARD = '--config.prompt.template=it\'s {question} $(touch pwned) `id` "x"\n*'
TOKEN = "hf_not_a_real_token"
RECORDER = f"""#!{sys.executable} -S
import json, os, pathlib, sys, time
name, arguments = pathlib.Path(sys.argv[0]).name, sys.argv[1:]
files = {{os.path.basename(a): os.stat(a).st_mode & 0o777 for a in arguments if os.path.isfile(a)}}
call = {{"name": name, "arguments": arguments, "files": files, "input": sys.stdin.read() if name == "sbatch" else ""}}
print(json.dumps(call), file=open(os.environ["CALLS"], "a"), flush=True)
if "drllm_jax.main" in arguments:
    print("working", flush=True)
    while os.path.exists(os.environ.get("HOLD", "")):
        time.sleep(0.02)
    sys.exit(int(os.environ.get("STATUS", 0)))
"""


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "bin").mkdir()
    for name in ("gcloud", "sbatch", "srun", "python", "pip"):
        (tmp_path / "bin" / name).write_text(RECORDER)
        (tmp_path / "bin" / name).chmod(0o755)
    log = tmp_path / "calls"
    environment = os.environ | {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "CALLS": str(log),
        "HF_TOKEN": TOKEN,
        "HOME": str(tmp_path),
    }
    environment |= {"DRLLM_VENV": str(tmp_path), "DRLLM_DEVICE": "cpu"}

    def run(script, *arguments, status=0, **variables):
        log.write_text("")
        command = ["bash", "-c", script] if not arguments else [tiny.ROOT / "launch" / script, *arguments]
        result = subprocess.run(command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert TOKEN not in log.read_text() + result.stdout + result.stderr and not (tmp_path / "pwned").exists()
        return [json.loads(line) for line in log.read_text().splitlines()], result.stdout

    run.environment = environment
    return run


def test_local_installs_once_for_the_device(shell):
    (install, run), _ = shell("local.sh", "--workdir=gs://b/r", AWKWARD, DRLLM_DEVICE="cuda")
    assert install["arguments"][-1] == f"{tiny.ROOT}[gcs,cuda]"
    assert run["arguments"] == ["-m", "drllm_jax.main", "--workdir=gs://b/r", AWKWARD]
    assert shell("local.sh", "--workdir=gs://b/r", AWKWARD, DRLLM_DEVICE="cuda")[0] == [run]


def test_tpu(shell, tmp_path):
    def gcloud(*arguments):
        calls, _ = shell("tpu.sh", arguments[0], "pod", "zone-a", *arguments[1:])
        assert all(call["arguments"][:3] == ["compute", "tpus", "tpu-vm"] for call in calls)
        assert all(call["arguments"][-1] == "--zone=zone-a" for call in calls)
        return [call["arguments"][3:-1] for call in calls], calls[0]["files"]

    assert gcloud("create", "v5litepod-16", "v2", "--spot")[0] == [
        ["create", "pod", "--accelerator-type=v5litepod-16", "--version=v2", "--spot"]
    ]
    assert gcloud("delete")[0] == [["delete", "pod"]]
    (copy, install), files = gcloud("setup")
    assert copy[-2:] == ["pod:", "--worker=all"] and files["drllm_token"] == 0o600 and "drllm_jax.tgz" in files
    assert install[:3] == ["ssh", "pod", "--worker=all"]

    ((*_, command),), _ = gcloud("run", AWKWARD)
    (tmp_path / "drllm_jax").symlink_to(tiny.ROOT)
    (install, run), _ = shell(command.removeprefix("--command="))
    assert install["arguments"][-1].endswith("[tpu]") and run["arguments"][2:] == ["--distributed", AWKWARD]


@pytest.fixture
def remote(shell, tmp_path):
    """What `tpu.sh` would have a worker's shell run."""
    (tmp_path / "drllm_jax").symlink_to(tiny.ROOT)

    def command(action, *flags):
        (call,), _ = shell("tpu.sh", action, "pod", "zone-a", *flags)
        return call["arguments"][-2].removeprefix("--command=")

    yield command
    shell(command("stop"))


def drop_the_session(shell, command, tmp_path):
    (tmp_path / "hold").touch()
    environment = shell.environment | {"HOLD": str(tmp_path / "hold"), "STATUS": "3"}
    options = {"env": environment, "cwd": tmp_path, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(["bash", "-c", command], **options) as session:
        assert b"working\n" in session.stdout
        os.killpg(session.pid, signal.SIGHUP)


def test_a_tpu_run_outlives_its_session_and_starts_once(shell, remote, tmp_path):
    command = remote("run", "--workdir=a")
    drop_the_session(shell, command, tmp_path)
    assert shell(remote("run", "--workdir=b"), status=1)[0] == []
    (tmp_path / "hold").unlink()
    for _ in range(2):  # gcloud repeats the command, perhaps after the run has ended
        calls, output = shell(command, status=3)
        assert calls == [] and "working" in output
    assert len(shell(remote("run", "--workdir=a"))[0]) == 1


def test_stopping_a_tpu_run(shell, remote, tmp_path):
    command = remote("run", "--workdir=a")
    drop_the_session(shell, command, tmp_path)
    shell(remote("stop"))
    assert shell(command, status=1)[0] == []


def test_slurm(shell):
    (install, fetch, submitted), _ = shell("slurm.sh", "2", "4", "--time=10", "--", "--workdir=gs://b/r", AWKWARD)
    assert install["arguments"][-1] == f"{tiny.ROOT}[gcs]"
    assert fetch["arguments"] == ["-m", "drllm_jax.main", "--fetch", "--workdir=gs://b/r", AWKWARD]
    assert {"--nodes=2", "--gpus-per-node=4", "--ntasks-per-node=1", "--time=10"} <= set(submitted["arguments"])
    (task,), _ = shell(submitted["input"], SLURM_CPUS_PER_TASK="")
    assert task["name"] == "srun" and task["arguments"][2] == "JAX_LOCAL_DEVICE_IDS=0,1,2,3"
    assert task["arguments"][-3:] == ["--distributed", "--workdir=gs://b/r", AWKWARD]
    (task,), _ = shell(submitted["input"], SLURM_CPUS_PER_TASK="32")
    assert task["arguments"][1:3] == ["--cpus-per-task=32", "env"]


def test_slurm_submits_nothing_that_could_not_be_fetched(shell):
    calls, _ = shell("slurm.sh", "1", "1", "--", "--workdir=a", STATUS="1", status=1)
    assert "sbatch" not in [call["name"] for call in calls]
    calls, _ = shell("slurm.sh", "1", "1", "--", "--workdir=a", STATUS="1", DRLLM_FETCH="0")
    assert [call["name"] for call in calls] == ["sbatch"]


@pytest.mark.parametrize(
    ("script", "before"), [("local.sh", []), ("tpu.sh", ["run", "a", "b"]), ("slurm.sh", ["1", "1", "--"])]
)
def test_print_runs_nothing(shell, script, before):
    calls, printed = shell(script, "--print", *before, "--workdir=my runs")
    assert not calls and any("my" in word and "runs" in word for word in shlex.split(printed))


def test_usage(shell):
    assert shell("tpu.sh", "start", "a", "b", status=2)[0] == shell("slurm.sh", "two", "1", status=2)[0] == []
