"""`search/labels.jsonl`, and `search/identity.json`, which says what the search was made from."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self

from drllm_jax.storage import DamagedError, Folder
from drllm_jax.store import hosts

IDENTITY, LABELS = "search/identity.json", "search/labels.jsonl"


@dataclasses.dataclass(frozen=True)
class StoredSearch:
    identity: dict[str, Any]  # the model, questions and settings
    code: str | None  # a digest of the search's code. None for labels from version 1, which are kept as they are.
    labels: str | None = None  # their checksum, once the search has finished

    @classmethod
    def find(cls, workdir: Folder) -> Self | None:
        """None if nothing has been searched yet."""
        if not workdir.exists(IDENTITY) or not (workdir.exists(LABELS) or (workdir / "search/chunks").names()):
            return None
        names = [field.name for field in dataclasses.fields(cls)]
        try:
            record = workdir.read_record(IDENTITY, names)
        except DamagedError as error:
            hosts.warn(f"{error}; the search stage makes it again")
            return None
        return cls(*(record[name] for name in names))

    def write(self, workdir: Folder) -> None:
        workdir.write_record(IDENTITY, dataclasses.asdict(self))

    def finish(self, workdir: Folder, rows: Iterable[dict[str, Any]]) -> None:
        workdir.write_lines(LABELS, rows)
        dataclasses.replace(self, labels=workdir.checksum(LABELS)).write(workdir)

    def is_whole(self, workdir: Folder) -> bool:
        return self.labels is not None and self.labels == workdir.checksum(LABELS)

    def rows(self, workdir: Folder) -> Iterator[dict[str, Any]]:
        if not self.is_whole(workdir):
            raise DamagedError(f"{workdir / LABELS} is damaged; run the search stage again")
        return workdir.read_lines(LABELS)
