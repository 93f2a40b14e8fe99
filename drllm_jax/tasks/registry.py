"""From a config's `data` and `prompt` sections to tokenised questions. A new task is one entry in `TASKS`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from drllm_jax.errors import InputError
from drllm_jax.tasks import arc, arithmetic, custom, dart, prompts, splits
from drllm_jax.tasks.graders import Imported
from drllm_jax.tasks.prompts import Question, Tokenizer
from drllm_jax.tasks.tables import HUB_PREFIX
from drllm_jax.tasks.task import SPLITS, Example, Style, Task


class Entry(NamedTuple):
    load: Callable[[str, Any, Any], dict[str, list[Example]]]  # (name, data, prompt)
    style: Callable[[Any, bool, bool], Style]  # (prompt, has choices, chat)


def _load_custom(name: str, data: Any, prompt: Any) -> dict[str, list[Example]]:
    if not data.train:
        raise InputError("give your questions with --config.data.train=FILE")
    files = {split: data[split] for split in SPLITS if data[split]}
    return custom.load(files, data.columns, answer_kind=data.answer_kind, encoding=data.encoding, grader=prompt.grader)


_ARC = Entry(
    lambda name, data, _: arc.load(name, data.root),
    lambda prompt, _, chat: arc.lettered(chat) if prompt.grader == "letter" else arc.RANKED,
)
_DART = Entry(lambda name, data, _: dart.load(name, data.root), lambda _, __, chat: dart.style(chat))
TASKS = {
    "arithmetic": Entry(lambda *_: arithmetic.load(), lambda *_: arithmetic.STYLE),
    **dict.fromkeys(arc.SUBSETS, _ARC),
    **dict.fromkeys(dart.LEVELS, _DART),
    custom.NAME: Entry(_load_custom, lambda prompt, *flags: custom.style(prompt.grader, *flags)),
}


def names(listed: str) -> list[str]:
    chosen = list(dict.fromkeys(name.strip().lower() for name in listed.split(",") if name.strip()))
    if not chosen or set(chosen) - set(TASKS):
        raise InputError(f"data.tasks={listed!r} must list some of: {', '.join(TASKS)}")
    return chosen


def needs_hub(data: Any) -> bool:
    built_in = set(names(data.tasks)) - {"arithmetic", custom.NAME}
    return bool(built_in and not data.root) or any(data[split].startswith(HUB_PREFIX) for split in SPLITS)


def style(name: str, prompt: Any, has_choices: bool, has_chat_template: bool) -> Style:
    """The task's own style, with whatever the `prompt` section overrides."""
    chat = has_chat_template if prompt.chat == "auto" else prompt.chat == "on"
    default = TASKS[name].style(prompt, has_choices, chat)
    if default is arithmetic.STYLE:
        return default
    overrides = {field: prompt[field] for field in ("template", "system", "max_new_tokens") if prompt[field]}
    if prompt.stop is not None:
        overrides["stop"] = tuple(prompt.stop)
    if isinstance(default.grader, Imported):
        _ = default.grader.function  # fails now, and not after the weights have loaded
    return dataclasses.replace(default, chat=default.chat or prompt.chat == "on", **overrides)


def load(data: Any, prompt: Any, has_chat_template: bool) -> list[Task]:
    tasks = []
    for name in names(data.tasks):
        examples = TASKS[name].load(name, data, prompt)
        has_choices = any(example.choices for part in examples.values() for example in part)
        tasks.append(Task(name, style(name, prompt, has_choices, has_chat_template), examples))
    # ARC asks some questions again with other choices, which is too close for a test set.
    key = splits.identity if any(task.name == custom.NAME for task in tasks) else splits.wording
    tasks = splits.separate(tasks, key)
    for task in tasks:
        for split in SPLITS:
            if not task.splits[split]:
                raise InputError(f"{task.name} has no {split} questions of its own; it needs more distinct rows")
            task.splits[split] = task.splits[split][: data[f"max_{split}"] or None]
    return tasks


def questions(tasks: list[Task], split: str, tokenizer: Tokenizer, limit: int) -> list[Question]:
    """A split's questions. Tasks alternate in proportion, so that any prefix samples them all."""
    placed = []
    for task in tasks:
        for index, example in enumerate(task.splits[split]):
            # No token spans this many characters on average, so an absurd input is refused untokenised.
            if len(example.question) > 64 * limit:
                raise InputError(f"question {example.id} is far past the limit of {limit} tokens")
            question = prompts.ask(task.name, example, task.style, tokenizer)
            if question.length > limit:
                raise InputError(
                    f"question {example.id} needs {question.length} tokens with its reply; the limit is "
                    f"{limit}, the lesser of prompt.max_tokens and the model's context"
                )
            placed.append((index / len(task.splits[split]), question))
    return [question for _, question in sorted(placed, key=lambda pair: pair[0])]
