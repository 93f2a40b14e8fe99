"""What a task is: questions in three splits, a way to ask them, and a way to grade the replies."""

import dataclasses
import json
import string
from collections.abc import Mapping
from typing import Any, Literal

from drllm_jax.tasks import graders
from drllm_jax.tasks.graders import Grader

SPLITS = ("train", "validation", "test")
LETTERS = string.ascii_uppercase


def letter(index: int) -> str:
    """A choice's name, as spreadsheets name columns: A to Z, then AA."""
    rounds, last = divmod(index, len(LETTERS))
    return (letter(rounds - 1) if rounds else "") + LETTERS[last]


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    id: str
    question: str  # empty for a passage of plain text
    answer: str  # with choices, the right one's letter; else the label, reply or passage
    choices: tuple[str, ...] = ()
    history: tuple[tuple[str, str], ...] = ()  # the (role, text) of each message before the question
    accepted: tuple[str, ...] = ()  # other right answers
    solution: str = ""  # reasoning that ends in the answer
    identity: str = dataclasses.field(default="", compare=False)  # shared by twins; see `twins.identified`

    @property
    def gold(self) -> int:
        """The index of the right choice, and 0 without one."""
        return next((index for index in range(len(self.choices)) if letter(index) == self.answer), 0)

    @property
    def answer_text(self) -> str:
        return self.choices[self.gold] if self.choices else self.answer


@dataclasses.dataclass(frozen=True)
class Style:
    """How a task is asked and graded."""

    template: str  # holds {question}, and may hold {choices}
    grader: Grader | None  # None unless the reply is generated
    chat: bool = False
    system: str = ""
    stop: tuple[str, ...] = ()
    max_new_tokens: int = 0
    reply: str = " {answer}"  # how the model would write the answer
    labels: tuple[str, ...] = ()  # ranked for every question
    perplexity: bool = False  # the answer is free text, of which only the likelihood is measured
    reasons: bool = False  # the model works toward its answer, so a bare answer is nothing to train on
    ends_choices: bool = False  # where one choice begins another, each is scored with its end
    shots: tuple[Example, ...] = ()  # solved examples before each question

    @property
    def kind(self) -> Literal["generated", "choices", "labels", "text"]:
        if self.grader is not None:
            return "generated"
        return "labels" if self.labels else "text" if self.perplexity else "choices"

    def to_json(self) -> dict[str, Any]:
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        record["shots"] = list(map(dataclasses.asdict, self.shots))
        if self.grader is not None:
            record |= {"grader": type(self.grader).__name__, "grading": dataclasses.asdict(self.grader)}  # type: ignore[call-overload]
        return json.loads(json.dumps(record))

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Style":
        fields = _with_tuples(record)
        grading = fields.pop("grading", {})
        if name := fields["grader"]:
            kind = getattr(graders, name)
            # Version 1 recorded only a grader's class, which is enough to ask.
            fields["grader"] = kind(**{"path": ""} | grading) if kind is graders.Imported else kind(**grading)
        return cls(**fields | {"shots": tuple(Example(**shot) for shot in fields.get("shots", ()))})


def _with_tuples(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


@dataclasses.dataclass(frozen=True)
class Task:
    name: str
    style: Style
    splits: dict[str, list[Example]]
    duplicates: int = 0  # rows dropped because their question had occurred already
    conflicts: int = 0  # questions whose rows disagree about the answer
    notes: tuple[str, ...] = ()  # how a user's files were understood, each as "Topic: text"
