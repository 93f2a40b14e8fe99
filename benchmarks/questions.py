"""Benchmark questions: the real ones under a data folder, or invented ones of about their length."""

import random

from drllm_jax.tasks import arc, arithmetic, dart, prompts
from drllm_jax.tasks.prompts import Question, Tokenizer
from drllm_jax.tasks.task import Example

_WORDS = [
    f"{first}{second}" for first in ("wa", "sto", "li", "me", "ro", "pla") for second in ("ter", "ne", "ght", "tal")
]


def examples(task: str, root: str) -> list[Example]:
    if task == "arithmetic":
        return arithmetic.load()["validation"]
    if root:
        return (arc.load("arc_easy", root) if task == "arc" else dart.load("dart_3", root))["validation"]
    rng = random.Random(0)

    def words(low: int, high: int) -> str:
        return " ".join(rng.choices(_WORDS, k=rng.randint(low, high)))

    if task == "arc":
        return [Example(str(i), words(10, 36), "B", tuple(words(1, 8) for _ in range(4))) for i in range(1000)]
    return [Example(str(i), words(20, 90), str(i)) for i in range(1000)]


def ask(task: str, root: str, tokenizer: Tokenizer) -> list[Question]:
    chat = tokenizer.has_chat_template
    style = {"arithmetic": arithmetic.STYLE, "arc": arc.lettered(chat), "dart": dart.style(chat)}[task]
    return [prompts.ask(task, example, style, tokenizer) for example in examples(task, root)]
