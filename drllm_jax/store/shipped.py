"""`routers/selection.json`: which policy a run ships, why, and for which model."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from drllm_jax.engine.replicas import Replicas
from drllm_jax.errors import InputError
from drllm_jax.model.source import GATES_PREFIX, ROUTER_PREFIX
from drllm_jax.storage import DamagedError, Folder, digest
from drllm_jax.store import checkpoints
from drllm_jax.store.checkpoints import Fitted

FILE = "routers/selection.json"
_CURE = "run the train stage again"


@dataclasses.dataclass(frozen=True)
class Selection:
    settings: str  # a digest of the model, questions and settings. Under others, no stage uses the selection.
    model: dict[str, str]  # see `model_record`
    prompts: dict[str, dict[str, Any]]  # each task's style
    shipped: str  # dense, or a candidate's name
    reason: str
    evidence: dict[str, dict[str, Any]]
    checkpoints: dict[str, str]  # for `routed` and for each candidate
    code: str = ""  # a digest of how it was made. Under another, only the train stage makes it again.

    @classmethod
    def find(cls, workdir: Folder) -> Self | None:
        if not workdir.exists(FILE):
            return None
        names = [field.name for field in dataclasses.fields(cls)]
        try:
            record = workdir.read_record(FILE, set(names) - {"code"})
        except DamagedError as error:
            raise DamagedError(f"{error}; {_CURE}") from None
        return cls(**{name: record[name] for name in names if name in record})

    @classmethod
    def read(cls, workdir: Folder) -> Self:
        if (selection := cls.find(workdir)) is None:
            raise InputError(f"{workdir} holds no trained routers; run the train stage first")
        return selection

    def write(self, workdir: Folder) -> None:
        workdir.write_record(FILE, dataclasses.asdict(self))

    def load(self, workdir: Folder, routers: str = "routed") -> Fitted:
        if routers not in self.checkpoints:
            raise InputError(f"routers must be one of {', '.join(self.checkpoints)}, not {routers!r}")
        try:
            return Fitted.load(workdir / "routers", self.checkpoints[routers])
        except DamagedError as error:
            raise DamagedError(f"{error}; {_CURE}") from None

    def is_whole(self, workdir: Folder) -> bool:
        return all(checkpoints.is_whole(workdir / "routers", name) for name in self.checkpoints.values())


def model_record(replicas: Replicas) -> dict[str, str]:
    """Where the model is, and what it is."""
    identity = {"fingerprint": replicas.fingerprint, "tokenizer": replicas.tokenizer.identity}
    return replicas.source.pinned() | identity | {"dtype": replicas.dtype.name}


def require_same_model(record: Mapping[str, str], replicas: Replicas) -> None:
    """Refuses a model that is not the one in a stored `model_record`. Version 1's name no tokeniser."""
    fingerprint = replicas.fingerprint if "tokenizer" in record else sampled_fingerprint(replicas)
    given, then = replicas.source.name, f"{record['name']} as it was when they were trained"
    if fingerprint != record["fingerprint"]:
        raise InputError(f"these routers were made for another model: {given} differs from {then}")
    if record.get("tokenizer", replicas.tokenizer.identity) != replicas.tokenizer.identity:
        raise InputError(
            f"these routers were made for another tokeniser: the vocabulary, chat template or stop tokens of {given} "
            f"differ from those of {then}"
        )


def sampled_fingerprint(replicas: Replicas) -> str:
    """Version 1's name for a model, from eight rows of each tensor."""
    replicas.check()
    sample, spec = hashlib.sha256(), replicas.spec
    for name, stored in sorted(replicas.source.all_tensors.items()):
        if stored.shape and not name.startswith((ROUTER_PREFIX, GATES_PREFIX)):
            tensor, (rows, *columns) = stored.open(), stored.shape
            parts = [tensor[row : row + 1] for row in range(0, rows, max(rows // 8, 1))] if columns else [tensor[:]]
            sample.update(name.encode() + b"".join(part.astype(np.float32).tobytes() for part in parts))
    computation = [spec.model_type, spec.heads, spec.kv_heads, spec.norm_eps, spec.rope_summary(0)]
    return digest(sample.hexdigest()[:32], computation)
