"""Orbax checkpoints of policies, and of training that is under way."""

import contextlib
import dataclasses
import io
import json
import pathlib
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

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


@contextlib.contextmanager
def _written(arrays: Arrays) -> Iterator[pathlib.Path]:
    """A temporary checkpoint. NumPy arrays carry no sharding, and so restore on any number of devices."""
    import orbax.checkpoint as ocp  # slow, and not needed to open a stock model

    # The newer interface's save waits for every host, whatever it is told.
    alone = ocp.options.MultiprocessingOptions(**_alone())
    writer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone)
    with tempfile.TemporaryDirectory() as scratch, writer:
        path = pathlib.Path(scratch) / "checkpoint"
        try:
            writer.save(path, {name: np.asarray(array) for name, array in arrays.items()})
        except ValueError as error:  # how TensorStore reports a full disk
            raise OSError(f"cannot write a checkpoint under {scratch}: {first_line(error)}") from None
        yield path


def _read(path: str) -> Arrays:
    import orbax.checkpoint.experimental.v1 as ocp  # the interface that also reads version 1's layout

    context = ocp.Context()
    for name, value in _alone().items():
        setattr(context.multiprocessing, name, value)
    with context:
        return jax.tree.map(np.asarray, ocp.load(path))


def _alone() -> dict[str, Any]:
    """Orbax's options for a host that handles a whole checkpoint, and waits for no other."""
    me = jax.process_index()
    return {"primary_host": me, "active_processes": {me}, "barrier_sync_key_prefix": f"process{me}"}
