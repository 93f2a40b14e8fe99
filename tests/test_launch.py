"""The launch scripts, against stand-ins that record how they were called."""

import json
import os
import shlex
import subprocess
import sys

import pytest

from tests import tiny

AWKWARD = '--config.prompt.template=it\'s {question} $(touch pwned) `id` "x"\n*'
TOKEN = "hf_not_a_real_token"
RECORDER = f"""#!{sys.executable}
import json, os, pathlib, sys
name, arguments = pathlib.Path(sys.argv[0]).name, sys.argv[1:]
files = {{os.path.basename(a): os.stat(a).st_mode & 0o777 for a in arguments if os.path.isfile(a)}}
call = {{"name": name, "arguments": arguments, "files": files, "input": sys.stdin.read() if name == "sbatch" else ""}}
print(json.dumps(call), file=open(os.environ["CALLS"], "a"))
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
    }
    environment |= {"DRLLM_VENV": str(tmp_path), "DRLLM_DEVICE": "cpu"}

    def run(script, *arguments, status=0, **variables):
        log.write_text("")
        command = ["bash", "-c", script] if not arguments else [tiny.ROOT / "launch" / script, *arguments]
        result = subprocess.run(command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        assert TOKEN not in log.read_text() + result.stdout + result.stderr and not (tmp_path / "pwned").exists()
        return [json.loads(line) for line in log.read_text().splitlines()], result.stdout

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


def test_slurm(shell):
    (_, submitted), _ = shell("slurm.sh", "2", "4", "--time=10", "--", AWKWARD)
    assert {"--nodes=2", "--gpus-per-node=4", "--ntasks-per-node=1", "--time=10"} <= set(submitted["arguments"])
    (task,), _ = shell(submitted["input"])
    assert task["name"] == "srun" and task["arguments"][2] == "JAX_LOCAL_DEVICE_IDS=0,1,2,3"
    assert task["arguments"][-2:] == ["--distributed", AWKWARD]


@pytest.mark.parametrize(
    ("script", "before"), [("local.sh", []), ("tpu.sh", ["run", "a", "b"]), ("slurm.sh", ["1", "1", "--"])]
)
def test_print_runs_nothing(shell, script, before):
    calls, printed = shell(script, "--print", *before, "--workdir=my runs")
    assert not calls and any("my" in word and "runs" in word for word in shlex.split(printed))


def test_usage(shell):
    assert shell("tpu.sh", "start", "a", "b", status=2)[0] == shell("slurm.sh", "two", "1", status=2)[0] == []
