"""A user's own questions: rows of `question`, `answer` and optional `choices`."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from drllm_jax.errors import InputError
from drllm_jax.tasks import arc, maths, splits, tables
from drllm_jax.tasks.graders import Exact, Imported, Maths
from drllm_jax.tasks.tables import Row
from drllm_jax.tasks.task import LETTERS, Example, Style

NAME = "custom"
ANSWER_KINDS = ("text", "letter", "index0", "index1")
_PLAIN = "Question: {question}\nAnswer:"


def style(grader: str, has_choices: bool, chat: bool) -> Style:
    """The default way to ask, for each grader."""
    if grader == "auto":
        grader = "likelihood" if has_choices else "exact"
    if has_choices != (grader in ("likelihood", "letter")) and ":" not in grader:
        raise InputError(f"prompt.grader={grader} does not suit rows {'with' if has_choices else 'without'} choices")
    if grader == "likelihood":
        return arc.RANKED
    if grader == "letter":
        return arc.lettered(chat)
    if grader == "maths":
        template = "{question}\nThink step by step, then give the final result as \\boxed{...}."
        stop = () if chat else ("\nQuestion:",)
        return Style(template if chat else _PLAIN, Maths(last_number=True), chat, stop=stop, max_new_tokens=256)
    question = "{question}\n{choices}" if has_choices else "{question}"
    template = f"{question}\nReply with the answer alone." if chat else _PLAIN.replace("{question}", question)
    judge = Exact() if grader == "exact" else Imported(grader)
    return Style(template, judge, chat, stop=("\n",), max_new_tokens=32)


def load(
    files: Mapping[str, str], columns: Mapping[str, str], *, answer_kind: str, encoding: str, grader: str
) -> dict[str, list[Example]]:
    """`files` gives the location of each split that the user has."""
    question, answer = columns["question"], columns["answer"]
    options = [name for name in columns["choices"].split(",") if name.strip()]
    required = [question, answer, *(options if options != ["choices"] else [])]
    rows = {split: tables.read(location, split, required, encoding) for split, location in files.items()}
    everything = [row for part in rows.values() for row in part]
    choices = [_choices(row, options) for row in everything]
    answers = [_text(row, answer) for row in everything]
    if any(choices):
        answers = _letters(everything, answers, choices, answer_kind)
    elif ":" not in grader:  # the user's own grader gets the answer as written
        answers = [_final_answer(text, boxed=grader == "maths") for text in answers]
    labelled = zip(answers, choices, strict=True)
    return splits.complete(
        {
            split: [
                Example(f"{split}-{row.number}", _text(row, question), gold, tuple(offered.values()))
                for row, (gold, offered) in zip(part, labelled, strict=False)
            ]
            for split, part in rows.items()
        }
    )


def _scalar(value: Any, row: Row, column: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{row.where}: {column!r} must be text, not {str(value)[:60]}")
    if value is None or value != value:  # NaN is how pandas saves a missing cell
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if re.search("[\0\ud800-\udfff]", text):
        raise InputError(f"{row.where}: {column!r} holds a character that is not text")
    # Pasted text brings no-break spaces, which no reply would match.
    return text.replace("\r\n", "\n").replace("\xa0", " ").strip()


def _text(row: Row, column: str) -> str:
    if text := _scalar(row.cells[tables.column_key(column)], row, column):
        return text
    raise InputError(f"{row.where}: {column!r} is empty")


def _final_answer(text: str, *, boxed: bool) -> str:
    """A worked solution's result, which GSM8K puts after `####` and MATH puts in a box."""
    if marked := re.search(r"\s####[ \t]*(\S[^\n]*)\Z", text):
        return marked[1]
    return [text, *maths.boxes(text)][-1] if boxed else text


def _choices(row: Row, columns: Sequence[str]) -> dict[str, str]:
    """A row's choices by their labels, from one column that holds a list or from a column for each."""
    values: Any = [row.cells.get(tables.column_key(column)) for column in columns]
    if len(columns) == 1:
        values = values[0].strip() if isinstance(values[0], str) else values[0]
    if not values:
        return {}
    if isinstance(values, str):
        values = _parse_list(values, row)
    labels: Sequence[Any] = LETTERS
    if isinstance(values, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        listed = isinstance(values.get("text"), list)
        labels, values = (values.get("label", labels), values["text"]) if listed else zip(*values.items(), strict=True)
    texts = [_scalar(value, row, "choices") for value in values] if isinstance(values, list | tuple) else []
    while len(columns) > 1 and texts and not texts[-1]:
        texts.pop()
    if not (2 <= len(texts) <= min(len(LETTERS), len(set(labels))) and all(texts)):
        raise InputError(f"{row.where}: expected 2 to {len(LETTERS)} choices, none empty, not {str(values)[:80]}")
    return {str(label).upper(): text for label, text in zip(labels, texts, strict=False)}


def _parse_list(text: str, row: Row) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        pass
    try:
        return ast.literal_eval(text)  # as pandas writes a list; this evaluates no code
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise InputError(
            f'{row.where}: write choices as ["one", "two"], or give each a column and list those in '
            f"data.columns.choices; found {text[:60]!r}"
        ) from None


def _letters(rows: list[Row], answers: list[str], choices: list[dict[str, str]], kind: str) -> list[str]:
    """Reads all answers in the one way that fits every row, since `2` may be a text or either index."""
    readings: dict[str, list[int | None]] = {name: [] for name in ANSWER_KINDS if kind in (name, "auto")}
    for row, answer, offered in zip(rows, answers, choices, strict=True):
        if not offered:
            raise InputError(f"{row.where}: this row has no choices, and others do")
        texts = list(offered.values())
        spellings = {
            "text": (answer, texts) if answer in texts else (answer.casefold(), [t.casefold() for t in texts]),
            "letter": (answer.strip("().").upper(), list(offered)),
            "index0": (answer, [str(index) for index in range(len(texts))]),
            "index1": (answer, [str(index + 1) for index in range(len(texts))]),
        }
        for name, found in readings.items():
            value, allowed = spellings[name]
            found.append(allowed.index(value) if value in allowed else None)
    fitting = {name: tuple(found) for name, found in readings.items() if None not in found}
    if not fitting:
        name = min(readings, key=lambda name: readings[name].count(None))
        index = readings[name].index(None)
        raise InputError(f"{rows[index].where}: the answer {answers[index]!r} is no choice's {name}")
    if len(set(fitting.values())) > 1:
        raise InputError(
            f"{rows[0].where}: the answers could be {' or '.join(fitting)}; set data.answer_kind to say which"
        )
    return [LETTERS[index or 0] for index in next(iter(fitting.values()))]
