"""What the benchmarks ask: real questions from a data folder, or invented ones of about their length."""

import csv
import pathlib
import random

from drllm_jax.tasks import arc, arithmetic, dart, prompts
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import Example
from drllm_jax.tasks.tokenizer import Tokenizer

# Each asks for a long reply.
REQUESTS = (
    "Explain in detail how a refrigerator keeps food cold.",
    "Write a story about a lighthouse keeper who finds a stranded whale.",
    "Describe the causes and the consequences of the French Revolution.",
    "How should I prepare for my first marathon? Give me a full plan.",
    "Write a letter to a friend about a week spent walking in the mountains.",
    "Explain how vaccines train the immune system, step by step.",
    "Compare living in a large city with living in a village.",
    "Write a Python function that merges two sorted lists, and explain how it works.",
    "Give me a recipe for a vegetable soup, with all the steps.",
    "Why does inflation happen, and what can a central bank do about it?",
    "Write an essay on why people keep diaries.",
    "Describe the life of a star, from its birth to its end.",
    "What should a beginner know before starting a vegetable garden?",
    "Explain the rules of chess to someone who has never played.",
    "Tell the history of the printing press and of its effects.",
    "How does a message travel across the internet? Explain it thoroughly.",
)
_WORDS = [first + second for first in ("wa", "sto", "li", "me", "ro", "pla") for second in ("ter", "ne", "ght", "tal")]


def examples(task: str, root: str) -> list[Example]:
    """`task` is arithmetic, arc or dart. DART's levels are mixed."""
    rng = random.Random(0)
    if task == "arithmetic":
        return arithmetic.load()["train"]
    if root and task == "arc":
        return arc.load("arc_easy", root)["train"]
    if root:
        levels = [example for level in dart.LEVELS for example in dart.load(level, root)["train"]]
        return rng.sample(levels, len(levels))
    if task == "arc":
        choices = [tuple(_words(rng, 1, 8) for _ in range(4)) for _ in range(2000)]
        return [Example(f"arc-{row}", _words(rng, 10, 36), "B", own) for row, own in enumerate(choices)]
    return [Example(f"dart-{row}", _words(rng, 20, 120), str(row)) for row in range(2000)]


def questions(task: str, root: str, tokenizer: Tokenizer, count: int, *, ranked: bool = False) -> list[Question]:
    chat = tokenizer.is_chat_model
    styles = {"arithmetic": arithmetic.STYLE, "arc": arc.RANKED if ranked else arc.lettered(chat)}
    return prompts.ask_all(task, examples(task, root)[:count], styles.get(task, dart.style(chat)), tokenizer)


def labelled(root: str) -> tuple[list[str], tuple[str, ...]]:
    """Banking77's texts, shuffled, and its labels."""
    rng = random.Random(0)
    if not root:
        return [_words(rng, 6, 20) for _ in range(2000)], tuple(_words(rng, 3, 7) for _ in range(77))
    with pathlib.Path(root, "banking77", "test.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rng.sample(rows, len(rows))], tuple(sorted({row["category"] for row in rows}))


def corpus() -> list[str]:
    """Text from which to learn a tokeniser that gives the invented questions a usual number of tokens."""
    templates = [arc.lettered(chat=True).template, dart.style(chat=True).template, "user assistant Question Answer"]
    return [*REQUESTS, *templates] * 2 + [example.question for example in examples("arc", "")]


def _words(rng: random.Random, least: int, most: int) -> str:
    return " ".join(rng.choices(_WORDS, k=rng.randint(least, most)))
