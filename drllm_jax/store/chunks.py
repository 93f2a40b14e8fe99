"""Work in fixed chunks of questions, each stored once as an immutable file.

bfloat16 results depend on what else is in the batch, so fixed chunks are what makes a resumed run equal an
undisturbed one. A file is named for everything that determines it, so it is never stale, and its checksum lies
beside it. Every host must make the same calls in the same order.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import tqdm

from drllm_jax import buckets, engine, model, routing
from drllm_jax.engine.core import Engine
from drllm_jax.engine.replicas import Replicas
from drllm_jax.storage import Folder, checksum, digest
from drllm_jax.store import checkpoints, hosts
from drllm_jax.store.checkpoints import Fitted, Progress
from drllm_jax.store.keys import code_digest, describe
from drllm_jax.tasks import tokenizer
from drllm_jax.tasks.prompts import Question

Chunk = list[Question]


class Store:
    """`inputs` always means whatever else, as JSON, the work depends on, its own `code_digest` included."""

    def __init__(self, folder: Folder, replicas: Replicas, chunk_size: int):
        self.folder, self.replicas, self.chunk_size = folder, replicas, chunk_size

    @functools.cached_property
    def key(self) -> str:
        """What all stored work depends on."""
        replicas, code = self.replicas, code_digest(buckets, routing, model, engine, tokenizer)
        return digest(replicas.fingerprint, replicas.tokenizer.identity, replicas.dtype.name, code)

    def once(self, name: str, make: Callable[[], bytes], *, inputs: Any = None) -> bytes:
        """Process 0 makes the file unless it is stored, and every host reads it. `name` has a `*` for the key."""
        file = name.replace("*", digest(self.key, inputs))
        if hosts.is_leader() and not self._is_whole(file):
            self._write(file, make())
        self._meet([file])
        return self.folder.read(file)

    def fitted(self, name: str, inputs: Any, make: Callable[[], Fitted], *, everywhere: bool = False) -> Fitted:
        """Process 0 fits and stores the policy unless it is stored. With `everywhere`, all hosts run `make`."""
        folder, key = self.folder / "fitted", self._name(name, inputs)
        if not hosts.agree(lambda: checkpoints.is_whole(folder, key)) and (everywhere or hosts.is_leader()):
            made = make()
            if hosts.is_leader():
                made.save(folder, key)
        self.progress(name, inputs).remove()
        self._meet([f"fitted/{key}.json"])
        return Fitted.load(folder, key)

    def progress(self, name: str, inputs: Any) -> Progress:
        """Where the `make` of a `fitted` with the same arguments can keep its state."""
        return Progress(self.folder / "progress", self._name(name, inputs))

    def compute(
        self,
        name: str,
        questions: Sequence[Question],
        work: Callable[[Engine, Chunk], bytes],
        *,
        inputs: Callable[[Chunk], Any],
        title: str,
    ) -> list[tuple[Chunk, str]]:
        """Makes sure that each chunk's `work` is stored, and returns the chunks with their files.

        `name` has a `*` for the key.
        """
        stored = self.compute_parts(
            name,
            questions,
            lambda replica, chunk, _: [work(replica, chunk)],
            inputs=lambda chunk: {"whole": inputs(chunk)},
            title=title,
        )
        return [(chunk, files["whole"]) for chunk, files in stored]

    def compute_parts(
        self,
        name: str,
        questions: Sequence[Question],
        work: Callable[[Engine, Chunk, list[str]], list[bytes]],
        *,
        inputs: Callable[[Chunk], Mapping[str, Any]],
        title: str,
    ) -> list[tuple[Chunk, dict[str, str]]]:
        """As `compute`, with a file for each part that `inputs` names. `work` does a chunk's missing parts at once."""
        # Neighbours in this order share the most tokens.
        ordered = sorted(questions, key=lambda question: (question.task, question.prompt, question.id))
        stored = []
        for start in range(0, len(ordered), self.chunk_size):
            chunk = ordered[start : start + self.chunk_size]
            asked = digest(self.key, list(map(describe, chunk)))
            stored.append((chunk, {part: name.replace("*", digest(asked, own)) for part, own in inputs(chunk).items()}))

        mine = stored[jax.process_index() :: jax.process_count()]
        missing = [(chunk, files, lacking) for chunk, files in mine if (lacking := self._lacking(files))]
        if missing:
            total, left = (sum(len(item[0]) for item in some) for some in (mine, missing))
            with tqdm.tqdm(desc=title, total=total, initial=total - left, unit="question", smoothing=0) as bar:

                def run(replica: Engine, item: tuple[Chunk, dict[str, str], list[str]]) -> None:
                    chunk, files, parts = item
                    made = zip(parts, work(replica, chunk, parts), strict=True)
                    self._write_together({files[part]: content for part, content in made}, _journal(files))
                    bar.update(len(chunk))

                self.replicas.map(run, missing)
        self._meet([file for _, files in stored for file in files.values()])
        return stored

    def _name(self, name: str, inputs: Any) -> str:
        return f"{name}-{digest(self.key, inputs)}"

    def _lacking(self, files: dict[str, str]) -> list[str]:
        """The parts to make, one for each file. Parts that an interrupted write began together are redone together."""
        begun = self.folder.read(_journal(files)).decode(errors="ignore") if self.folder.exists(_journal(files)) else ""
        parts = {file: part for part, file in files.items()}
        return [part for file, part in parts.items() if file in begun or not self._is_whole(file)]

    def _write_together(self, contents: dict[str, bytes], journal: str) -> None:
        if len(contents) > 1:
            self.folder.write(journal, "\n".join(contents).encode())
        for file, content in contents.items():
            self._write(file, content)
        self.folder.remove(journal)

    def _write(self, file: str, content: bytes) -> None:
        # In this order, a file without its checksum was never merely interrupted.
        self.folder.write(f"{file}.sum", checksum(content).encode())
        self.folder.write(file, content)

    def _is_whole(self, file: str) -> bool:
        if (found := self.folder.checksum(file)) is None:
            return False
        if self.folder.exists(f"{file}.sum") and self.folder.read(f"{file}.sum") == found.encode():
            return True
        hosts.warn(f"{self.folder / file} is damaged; making it again")
        return False

    def _meet(self, files: list[str]) -> None:
        if jax.process_count() > 1:
            hosts.barrier()
            for file in files:  # a shared folder can be slow to show another host's files
                self.folder.wait_for(file)


def _journal(files: dict[str, str]) -> str:
    return f"{min(files.values(), default='')}.begun"
