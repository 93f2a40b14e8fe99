"""Orbax checkpoints of policies, and of training that is under way."""

import contextlib
import dataclasses
import io
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from drllm_jax.errors import first_line
from drllm_jax.routing.policy import Policy
from drllm_jax.storage import DamagedError, Folder, checksum
from drllm_jax.store import hosts

Arrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Fitted:
    """`NAME/` holds the arrays, and `NAME.json`, which is written last, the rest and the files' checksums."""

    policy: Policy
    notes: dict[str, Any]  # JSON: how it was fitted, and how well

    def save(self, folder: Folder, name: str) -> None:
        with _written(self.policy.arrays()) as path:
            files = {inner: checksum(content) for inner, content in _files(path)}
            remove(folder, name)
            (folder / name).upload(path)
        folder.write_record(f"{name}.json", {"policy": self.policy.settings(), "notes": self.notes, "files": files})

    @classmethod
    def load(cls, folder: Folder, name: str) -> "Fitted":
        record = _verified(folder, name)
        with tempfile.TemporaryDirectory() as scratch:
            (folder / name).download(pathlib.Path(scratch))
            try:
                arrays = _read(scratch)
            except Exception as error:  # version 1 has no checksums
                raise DamagedError(f"the checkpoint {folder / name} is damaged: {first_line(error)}") from None
        return cls(Policy.restore(arrays, record["policy"]), record["notes"])


def is_whole(folder: Folder, name: str) -> bool:
    """Whether a `Fitted` is stored under `name`. One that is damaged is named."""
    if not folder.exists(f"{name}.json"):
        return False
    try:
        _verified(folder, name)
    except DamagedError as error:
        hosts.warn(f"{error}; making it again")
        return False
    return True


def remove(folder: Folder, name: str) -> None:
    folder.remove(f"{name}.json")
    folder.remove(name)


class Progress:
    """The latest state of a training. It is zipped, since one file can be replaced atomically anywhere."""

    def __init__(self, folder: Folder, name: str):
        self._folder, self._file = folder, f"{name}.zip"

    def load(self) -> tuple[Arrays, dict[str, Any]] | None:
        if not self._folder.exists(self._file):
            return None
        content = self._folder.read(self._file)
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive, tempfile.TemporaryDirectory() as scratch:
                archive.extractall(scratch)
                return _read(f"{scratch}/arrays"), json.loads(archive.read("notes.json"))
        except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError, ValueError):
            hosts.warn(f"{self._folder / self._file} is damaged; training from the start")
            return None

    def save(self, arrays: Arrays, notes: dict[str, Any]) -> None:
        if not hosts.is_leader():
            return
        content = io.BytesIO()
        with _written(arrays) as path, zipfile.ZipFile(content, "w") as archive:
            archive.writestr("notes.json", json.dumps(notes))
            for inner, part in _files(path):
                archive.writestr(f"arrays/{inner}", part)
        self._folder.write(self._file, content.getvalue())

    def remove(self) -> None:
        if hosts.is_leader():
            self._folder.remove(self._file)


def _verified(folder: Folder, name: str) -> dict[str, Any]:
    if not folder.exists(f"{name}.json"):
        raise DamagedError(f"the checkpoint {folder / name} is missing")
    record = folder.read_record(f"{name}.json", ("policy", "notes"))
    for file, expected in record.get("files", {}).items():
        if (folder / name).checksum(file) != expected:
            raise DamagedError(f"the checkpoint {folder / name} is damaged: {file} is not as it was written")
    return record


def _files(folder: pathlib.Path) -> Iterator[tuple[str, bytes]]:
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            yield path.relative_to(folder).as_posix(), path.read_bytes()


def _orbax() -> Any:
    import orbax.checkpoint.experimental.v1 as ocp  # slow, and not needed to open a stock model

    return ocp


@contextlib.contextmanager
def _written(arrays: Arrays) -> Iterator[pathlib.Path]:
    """A temporary checkpoint. NumPy arrays carry no sharding, and so restore on any number of devices."""
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    with tempfile.TemporaryDirectory() as scratch:
        path = pathlib.Path(scratch) / "checkpoint"
        try:
            (_orbax().save if jax.process_count() == 1 else _save_in_child)(path, arrays)
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(f"cannot write a checkpoint under {scratch}: {first_line(error)}") from None
        yield path


def _save_in_child(path: pathlib.Path, arrays: Arrays) -> None:
    """Orbax's save waits for every host, and only process 0 saves. A child belongs to no cluster."""
    command, content = [sys.executable, "-m", __name__, str(path)], safetensors.numpy.save(arrays)
    child = subprocess.run(command, input=content, env=os.environ | {"JAX_PLATFORMS": "cpu"}, capture_output=True)
    if child.returncode:
        raise ValueError(child.stderr.decode().strip().rpartition("\n")[2])


def _read(path: str) -> Arrays:
    ocp, me = _orbax(), jax.process_index()
    context = ocp.Context()
    if jax.process_count() > 1:  # each host reads the whole of it, and waits for no other
        context.multiprocessing.primary_host, context.multiprocessing.active_processes = me, {me}
        context.multiprocessing.barrier_sync_key_prefix = f"process{me}"
    with context:
        return jax.tree.map(np.asarray, ocp.load(path))


if __name__ == "__main__":
    _orbax().save(pathlib.Path(sys.argv[1]), safetensors.numpy.load(sys.stdin.buffer.read()))
