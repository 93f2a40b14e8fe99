"""Orbax checkpoints. `NAME/` holds the arrays, and `NAME.json`, written last, says that they are whole."""

import dataclasses
import pathlib
import tempfile
from typing import Any

import jax
import numpy as np

from drllm_jax.errors import InputError, first_line
from drllm_jax.model.router import Policy
from drllm_jax.storage import FORMAT_VERSION, Folder, check_version

Arrays = dict[str, np.ndarray]


def _orbax() -> tuple[Any, Any]:
    import orbax.checkpoint.experimental.v1 as ocp

    # Routers are small: each process handles them whole, in a folder of its own, and waits for no other.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(me, {me}, f"process{me}") if jax.process_count() > 1 else None
    return ocp, ocp.Context(multiprocessing_options=alone)


def save(folder: Folder, name: str, arrays: Arrays, notes: dict[str, Any]) -> None:
    ocp, context = _orbax()
    with tempfile.TemporaryDirectory() as scratch, context:
        path = pathlib.Path(scratch) / "checkpoint"
        try:
            # As numpy arrays they carry no sharding, and so restore on any number of devices.
            ocp.save(path, jax.device_get(arrays))
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(f"cannot write a checkpoint under {scratch}: {first_line(error)}") from None
        folder.remove(name)
        (folder / name).upload(path)
    folder.write_json(f"{name}.json", {"format_version": FORMAT_VERSION, **notes})


def load(folder: Folder, name: str) -> tuple[Arrays, dict[str, Any]]:
    notes = folder.read_json(f"{name}.json")
    check_version(notes, folder / name)
    ocp, context = _orbax()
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
