"""Work in fixed chunks of questions, each stored once as an immutable file.

bfloat16 results depend on what else is in the batch, so fixed chunks are what makes a resumed run equal an
undisturbed one. A file is named for everything that determines it, so it can never be stale. The same files
are all that hosts exchange.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import tqdm

from drllm_jax.inference.replicas import Replicas
from drllm_jax.model.decoder import Decoder
from drllm_jax.storage import Folder, digest
from drllm_jax.tasks.prompts import Question

Chunk = list[Question]


def is_leader() -> bool:
    return jax.process_index() == 0


def describe(question: Question) -> list[Any]:
    """All that a question's rollouts depend on, beside the model."""
    style, example = question.style, question.example
    grading = [style.grader.identity if style.grader else None, style.stop, style.max_new_tokens]
    return [question.task, example.id, question.prompt, question.continuations, example.answer, *grading]


class Store:
    def __init__(self, folder: Folder, replicas: Replicas, chunk_size: int):
        self.folder, self.replicas, self.chunk_size = folder, replicas, chunk_size

    def once(self, name: str, make: Callable[[], bytes]) -> bytes:
        """Process 0 makes the file unless it exists, and every host reads it. So all hosts agree."""
        if is_leader() and not self.folder.exists(name):
            self.folder.write(name, make())
        self.folder.wait_for(name)
        return self.folder.read(name)

    def compute(
        self,
        name: str,
        questions: Sequence[Question],
        work: Callable[[Decoder, Chunk], bytes],
        *,
        inputs: Callable[[Chunk], Any],
        title: str,
    ) -> list[tuple[Chunk, str]]:
        """Makes sure that each chunk's `work` is stored, and returns the chunks with their files.

        `name` has a `*` for the digest. `inputs` gives whatever else, as JSON, a chunk's work depends on.
        """
        # Neighbours in this order share the most tokens.
        ordered = sorted(questions, key=lambda question: (question.task, question.prompt, question.id))
        chunks = [ordered[start : start + self.chunk_size] for start in range(0, len(ordered), self.chunk_size)]
        files = [name.replace("*", digest(list(map(describe, chunk)), inputs(chunk))) for chunk in chunks]
        stored = list(zip(chunks, files, strict=True))
        mine = stored[jax.process_index() :: jax.process_count()]
        missing = [(chunk, file) for chunk, file in mine if not self.folder.exists(file)]
        if missing:
            total, left = (sum(len(chunk) for chunk, _ in part) for part in (mine, missing))
            with tqdm.tqdm(desc=title, total=total, initial=total - left, unit="question", smoothing=0) as bar:

                def run(decoder: Decoder, item: tuple[Chunk, str]) -> None:
                    self.folder.write(item[1], work(decoder, item[0]))
                    bar.update(len(item[0]))

                self.replicas.map(run, missing)
        for file in files:
            self.folder.wait_for(file)
        return stored
