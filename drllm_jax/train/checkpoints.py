"""Orbax checkpoints. `NAME/` holds the arrays, and `NAME.json`, written last, says that they are whole."""

import dataclasses
import os
import pathlib
import subprocess
import sys
import tempfile
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from drllm_jax.errors import InputError, first_line
from drllm_jax.model.router import Policy
from drllm_jax.storage import FORMAT_VERSION, Folder, check_version

Arrays = dict[str, np.ndarray]


def _orbax() -> Any:
    import orbax.checkpoint.experimental.v1 as ocp  # slow, and not needed to open a stock model

    return ocp


def _write(path: pathlib.Path, arrays: Arrays) -> None:
    """Numpy arrays carry no sharding, and so restore on any number of devices."""
    if jax.process_count() == 1:
        _orbax().save(path, arrays)
        return
    # Orbax's save waits for every host, and only process 0 comes here. A child belongs to no cluster.
    command = [sys.executable, "-m", __name__, str(path)]
    content = safetensors.numpy.save({name: np.array(array, order="C") for name, array in arrays.items()})
    child = subprocess.run(command, input=content, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True)
    if child.returncode:
        raise ValueError(child.stderr.decode().strip().rpartition("\n")[2])


def save(folder: Folder, name: str, arrays: Arrays, notes: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        path = pathlib.Path(scratch) / "checkpoint"
        try:
            _write(path, jax.device_get(arrays))
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(f"cannot write a checkpoint under {scratch}: {first_line(error)}") from None
        folder.remove(name)
        (folder / name).upload(path)
    folder.write_json(f"{name}.json", {"format_version": FORMAT_VERSION, **notes})


def load(folder: Folder, name: str) -> tuple[Arrays, dict[str, Any]]:
    notes = folder.read_json(f"{name}.json")
    check_version(notes, folder / name)
    ocp, me = _orbax(), jax.process_index()
    context = ocp.Context()
    if jax.process_count() > 1:  # each host reads the whole of it, and waits for no other
        context.multiprocessing.primary_host, context.multiprocessing.active_processes = me, {me}
        context.multiprocessing.barrier_sync_key_prefix = f"process{me}"
    with tempfile.TemporaryDirectory() as scratch, context:
        (folder / name).download(pathlib.Path(scratch))
        try:
            return jax.tree.map(np.asarray, ocp.load(scratch)), notes
        except Exception as error:
            raise InputError(f"the checkpoint {folder / name} is damaged: {first_line(error)}") from None


def remove(folder: Folder, name: str) -> None:
    folder.remove(f"{name}.json")
    folder.remove(name)


@dataclasses.dataclass(frozen=True)
class Fitted:
    policy: Policy
    notes: dict[str, Any]  # JSON: how it was fitted, and how well

    def save(self, folder: Folder, name: str) -> None:
        save(folder, name, self.policy.arrays(), {"policy": self.policy.settings(), "notes": self.notes})

    @classmethod
    def load(cls, folder: Folder, name: str) -> "Fitted":
        arrays, record = load(folder, name)
        return cls(Policy.restore(arrays, record["policy"]), record["notes"])


if __name__ == "__main__":
    _write(pathlib.Path(sys.argv[1]), safetensors.numpy.load(sys.stdin.buffer.read()))
