"""`routers/selection.json`: which routers a run ships, and why."""

import dataclasses
from typing import Any, Self

from drllm_jax.errors import InputError
from drllm_jax.storage import FORMAT_VERSION, Folder, check_version
from drllm_jax.train.checkpoints import Fitted

_FILE = "routers/selection.json"
NAMES = {
    "dense": "the dense model",
    "paper": "the paper's routers",
    "value": "value routers",
    "fixed": "a fixed route",
}


@dataclasses.dataclass(frozen=True)
class Selection:
    settings: str  # a digest of all that the selection was made from
    model: dict[str, str]
    prompts: dict[str, dict[str, Any]]  # each task's style
    shipped: str  # a key of NAMES
    reason: str
    evidence: dict[str, dict[str, Any]]
    checkpoints: dict[str, str]  # for `routed` and for each candidate

    @classmethod
    def find(cls, workdir: Folder) -> Self | None:
        if not workdir.exists(_FILE):
            return None
        record = workdir.read_json(_FILE)
        check_version(record, workdir / _FILE)
        return cls(**{field.name: record[field.name] for field in dataclasses.fields(cls)})

    @classmethod
    def read(cls, workdir: Folder) -> Self:
        if (selection := cls.find(workdir)) is None:
            raise InputError(f"{workdir} holds no trained routers; run the search and train stages first")
        return selection

    def write(self, workdir: Folder) -> None:
        workdir.write_json(_FILE, {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)})

    def load(self, workdir: Folder, routers: str = "routed") -> Fitted:
        if routers not in self.checkpoints:
            raise InputError(f"routers must be one of {', '.join(self.checkpoints)}, not {routers!r}")
        return Fitted.load(workdir / "routers", self.checkpoints[routers])
