"""What a task is: questions in three splits, a way to ask them, and a way to grade the replies."""

import dataclasses
import string

from drllm_jax.tasks.graders import Grader

SPLITS = ("train", "validation", "test")
LETTERS = string.ascii_uppercase


@dataclasses.dataclass(frozen=True)
class Example:
    id: str
    question: str
    answer: str  # with choices, the right one's letter
    choices: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Style:
    """How a task is asked and graded."""

    template: str  # holds {question}, and may hold {choices}
    grader: Grader | None  # None ranks the choices by likelihood
    chat: bool = False
    system: str = ""
    stop: tuple[str, ...] = ()
    max_new_tokens: int = 0
    # A model reply around {answer}, for the gold log-probability.
    reply: str = " {answer}"


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    style: Style
    splits: dict[str, list[Example]]
    duplicates: int = 0  # rows dropped because their question had occurred already
