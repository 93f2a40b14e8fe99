"""Train, validation and test sets that share no question. They do not depend on a run's seed."""

import dataclasses
import hashlib
import unicodedata
from collections.abc import Callable, Iterable

from drllm_jax.tasks.task import SPLITS, Example, Task

# The share of the given questions that a missing split takes.
_SHARES = {"test": 0.2, "validation": 0.15}


def wording(example: Example) -> str:
    return " ".join(unicodedata.normalize("NFC", example.question).casefold().split())


def identity(example: Example) -> str:
    """Choices belong to a question: many may ask only "Which is true?"."""
    return "\n".join([wording(example), *sorted(choice.casefold() for choice in example.choices)])


def shuffled(examples: Iterable[Example]) -> list[Example]:
    """An order in which any prefix is a fair sample, and copies of a question are neighbours."""
    return sorted(examples, key=lambda example: hashlib.sha256(identity(example).encode()).digest())


def complete(given: dict[str, list[Example]]) -> dict[str, list[Example]]:
    """Shuffles each split, and cuts the missing ones from the training questions."""
    splits = {name: shuffled(examples) for name, examples in given.items()}
    elsewhere = {identity(example) for name in given.keys() - {"train"} for example in given[name]}
    free = [key for key in dict.fromkeys(map(identity, splits["train"])) if key not in elsewhere]
    total = len(free)
    for name, share in _SHARES.items():
        if name not in splits:
            count = max(round(share * total), 1)
            taken, free = set(free[:count]), free[count:]
            splits[name] = [example for example in splits["train"] if identity(example) in taken]
            splits["train"] = [example for example in splits["train"] if identity(example) not in taken]
    return splits


def separate(tasks: list[Task], key: Callable[[Example], str]) -> list[Task]:
    """Removes repeated rows, and keeps a question that occurs in two splits only in the later one."""
    held_out: set[str] = set()
    kept: list[dict[str, list[Example]]] = [{} for _ in tasks]
    for name in reversed(SPLITS):
        for task, splits in zip(tasks, kept, strict=True):
            unique: dict[Example, Example] = {}
            for example in task.splits[name]:
                if key(example) not in held_out:
                    unique.setdefault(dataclasses.replace(example, id=""), example)
            splits[name] = list(unique.values())
        held_out |= {key(example) for splits in kept for example in splits[name]}
    return [
        Task(task.name, task.style, splits, sum(len(task.splits[name]) - len(splits[name]) for name in SPLITS))
        for task, splits in zip(tasks, kept, strict=True)
    ]
