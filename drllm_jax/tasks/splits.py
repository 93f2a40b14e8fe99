"""Train, validation and test sets that share no question. They do not depend on a run's seed."""

import dataclasses
import hashlib
import itertools
import unicodedata
from collections.abc import Callable, Iterable

from drllm_jax.tasks import twins
from drllm_jax.tasks.task import SPLITS, Example, Task

Splits = dict[str, list[Example]]

# The share of the given questions that a missing split takes.
_SHARES = {"test": 0.2, "validation": 0.15}


def wording(example: Example) -> str:
    return " ".join(unicodedata.normalize("NFC", example.question or example.answer).casefold().split())


def identity(example: Example) -> str:
    return example.identity


def shuffled(examples: Iterable[Example]) -> list[Example]:
    """An order in which any prefix is a fair sample. Stored runs rely on it, so the key never changes."""

    def place(example: Example) -> bytes:
        earlier, choices = (text for _, text in example.history), (text.casefold() for text in example.choices)
        return hashlib.sha256("\n".join([*earlier, wording(example), *sorted(choices)]).encode()).digest()

    return sorted(examples, key=place)


def identified(all_splits: list[Splits]) -> list[Splits]:
    """Finds twins across all splits of all tasks."""
    found = iter(twins.identified([example for splits in all_splits for part in splits.values() for example in part]))
    return [{name: list(itertools.islice(found, len(part))) for name, part in splits.items()} for splits in all_splits]


def complete(given: Splits, key: Callable[[Example], str]) -> Splits:
    """Shuffles each split, and cuts the missing ones from the training questions. Equal keys stay together."""
    splits = {name: shuffled(examples) for name, examples in given.items()}
    elsewhere = {key(example) for name in given.keys() - {"train"} for example in given[name]}
    free = [name for name in dict.fromkeys(map(key, splits["train"])) if name not in elsewhere]
    total = len(free)
    for name, share in _SHARES.items():
        if name not in splits:
            count = max(round(share * total), 1)
            taken, free = set(free[:count]), free[count:]
            splits[name] = [example for example in splits["train"] if key(example) in taken]
            splits["train"] = [example for example in splits["train"] if key(example) not in taken]
    return splits


def separate(tasks: list[Task], key: Callable[[Example], str]) -> list[Task]:
    """Keeps each `key` only in the last split that has it. Held-out splits keep one row for each question."""
    held_out: set[str] = set()
    kept: list[Splits] = [{} for _ in tasks]
    for name in reversed(SPLITS):
        seen: set[str | Example] = set()
        for task, splits in zip(tasks, kept, strict=True):
            splits[name] = []
            for example in task.splits[name]:
                row = dataclasses.replace(example, id=task.name) if name == "train" else example.identity
                if row not in seen and key(example) not in held_out:
                    seen.add(row)
                    splits[name].append(example)
        held_out |= {key(example) for splits in kept for example in splits[name]}
    return [
        dataclasses.replace(
            task,
            splits=splits,
            duplicates=sum(len(task.splits[name]) - len(splits[name]) for name in SPLITS),
            # Many replies in prose may be good ones.
            conflicts=0 if task.style.perplexity else twins.conflicts(itertools.chain(*task.splits.values())),
        )
        for task, splits in zip(tasks, kept, strict=True)
    ]
