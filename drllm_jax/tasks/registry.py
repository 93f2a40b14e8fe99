"""From a config's `data` and `prompt` sections to tokenised questions. A new task is one entry in `TASKS`."""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from drllm_jax.errors import InputError
from drllm_jax.tasks import arc, arithmetic, custom, dart, prompts, splits
from drllm_jax.tasks.graders import Imported
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.tables import HUB_PREFIX
from drllm_jax.tasks.task import SPLITS, Example, Style, Task
from drllm_jax.tasks.tokenizer import Tokenizer

_BATCH = 1024  # questions tokenised at once
_ROOM_TO_REASON = 32  # new tokens


def _arc(name: str, data: Any, prompt: Any, chat: bool) -> Task:
    return Task(name, arc.lettered(chat) if prompt.grader == "letter" else arc.RANKED, arc.load(name, data.root))


def _custom(name: str, data: Any, prompt: Any, chat: bool) -> Task:
    if not data.train:
        raise InputError("give your questions with --config.data.train=FILE")
    files = {split: data[split] for split in SPLITS if data[split]}
    settings = {"answer_kind": data.answer_kind, "encoding": data.encoding, "label_names": data.labels}
    return custom.load(files, data.columns, **settings, grader=prompt.grader, chat=chat)


# Each takes the task's name, the `data` and `prompt` sections, and whether the model is to be asked in a chat.
TASKS: dict[str, Callable[[str, Any, Any, bool], Task]] = {
    "arithmetic": lambda name, *_: Task(name, arithmetic.STYLE, arithmetic.load()),
    **dict.fromkeys(arc.SUBSETS, _arc),
    **dict.fromkeys(dart.LEVELS, lambda name, data, _, chat: Task(name, dart.style(chat), dart.load(name, data.root))),
    custom.NAME: _custom,
}


def names(listed: str) -> list[str]:
    chosen = list(dict.fromkeys(name.strip().lower() for name in listed.split(",") if name.strip()))
    if not chosen or set(chosen) - set(TASKS):
        raise InputError(f"data.tasks={listed!r} must list some of: {', '.join(TASKS)}")
    return chosen


def needs_hub(data: Any) -> bool:
    built_in = set(names(data.tasks)) - {"arithmetic", custom.NAME}
    return bool(built_in and not data.root) or any(data[split].startswith(HUB_PREFIX) for split in SPLITS)


def load(data: Any, prompt: Any, is_chat_model: bool) -> list[Task]:
    chat = is_chat_model if prompt.chat == "auto" else prompt.chat == "on"
    tasks = [TASKS[name](name, data, prompt, chat) for name in names(data.tasks)]
    tasks = [
        dataclasses.replace(task, style=_overridden(task.style, prompt), splits=examples)
        for task, examples in zip(tasks, splits.identified([task.splits for task in tasks]), strict=True)
    ]
    # ARC asks some questions again with other choices, which is too close for a test set.
    tasks = splits.separate(tasks, splits.identity if custom.NAME in names(data.tasks) else splits.wording)
    tasks = [_with_shots(task, prompt.shots) for task in tasks]
    for task in tasks:
        for split in SPLITS:
            if not task.splits[split]:
                raise InputError(f"{task.name} has no {split} questions of its own; it needs more distinct rows")
            task.splits[split] = task.splits[split][: data[f"max_{split}"] or None]
    return tasks


def _overridden(style: Style, prompt: Any) -> Style:
    """The task's own style, with whatever the `prompt` section overrides."""
    if style is arithmetic.STYLE:
        return style
    overrides = {field: prompt[field] for field in ("template", "max_new_tokens") if prompt[field]}
    overrides["system"] = "\n\n".join(filter(None, (prompt.system, style.system)))
    if prompt.stop is not None:
        overrides["stop"] = tuple(prompt.stop)
    if 0 < prompt.max_new_tokens < _ROOM_TO_REASON:
        overrides["reasons"] = False
    if isinstance(style.grader, Imported):
        _ = style.grader.function  # fails now, and not after the weights have loaded
    return dataclasses.replace(style, chat=style.chat or prompt.chat == "on", **overrides)


def _with_shots(task: Task, count: int) -> Task:
    """Moves `count` questions from the training set into the prompt, so that none is ever shown its own answer."""
    if not count or task.style is arithmetic.STYLE:
        return task
    train = task.splits["train"]
    if not train or not train[0].question:
        raise InputError("prompt.shots needs training questions with answers, which plain text lacks")
    distinct = list({example.identity: example for example in reversed(train)}.values())
    if count >= len(distinct):
        raise InputError(f"prompt.shots={count} would leave none of {task.name}'s {len(distinct)} training questions")
    # No label or letter comes twice before all have come once, since models copy the commonest answer.
    turns: dict[str, itertools.count[int]] = collections.defaultdict(itertools.count)
    shots = sorted(splits.shuffled(distinct), key=lambda example: next(turns[example.answer]))[:count]
    shown = {example.identity for example in shots}
    return dataclasses.replace(
        task,
        style=dataclasses.replace(task.style, shots=tuple(shots)),
        splits=task.splits | {"train": [example for example in train if example.identity not in shown]},
    )


def questions(tasks: list[Task], split: str, tokenizer: Tokenizer, limit: int) -> list[Question]:
    """A split's questions. Tasks alternate in proportion, so that any prefix samples them all."""
    placed = []
    for task in tasks:
        examples = task.splits[split]
        for start in range(0, len(examples), _BATCH):
            batch = [_plausible(example, limit) for example in examples[start : start + _BATCH]]
            for index, question in enumerate(prompts.ask_all(task.name, batch, task.style, tokenizer), start):
                placed.append((index / len(examples), _fitted(question, limit)))
    return [question for _, question in sorted(placed, key=lambda pair: pair[0])]


def _plausible(example: Example, limit: int) -> Example:
    # No token spans this many characters on average, so an absurd input is refused untokenised.
    if len(example.question) > 64 * limit:
        raise InputError(f"question {example.id} is far past the limit of {limit} tokens")
    return example


def _fitted(question: Question, limit: int) -> Question:
    """Free text and solutions are cut to the limit, as their openings are still worth learning. A prompt never is."""
    room = limit - len(question.prompt)
    if question.length > limit and room > 0:
        if question.style.perplexity:
            question = dataclasses.replace(question, continuations=(question.continuations[0][:room],))
        question = dataclasses.replace(question, target=question.target[:room])
    if question.length > limit:
        raise InputError(
            f"question {question.id} needs {question.length} tokens with its reply; the limit is "
            f"{limit}, the lesser of prompt.max_tokens and the model's context"
        )
    return question
