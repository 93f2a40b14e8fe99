"""A multiple-choice row's options, and which of them its answer names."""

import re
from collections.abc import Sequence
from typing import Any

from drllm_jax.errors import InputError
from drllm_jax.tasks import cells
from drllm_jax.tasks.tables import Row
from drllm_jax.tasks.task import letter

ANSWER_KINDS = ("text", "letter", "index0", "index1")
_MARKED = re.compile(r"\(?([A-Za-z])(?:\)\s*|[.:]\s+)(\S.*)", re.DOTALL)


def offered(row: Row, columns: Sequence[str]) -> dict[str, str]:
    """A row's choices by their marks, from one column that holds a list or from a column for each."""
    values: Any = [row.get(column) for column in columns]
    if len(columns) == 1:
        values = values[0].strip() if isinstance(values[0], str) else values[0]
        if not values:
            return {}
    if isinstance(written := values, str) and (values := cells.parsed(written)) is None:
        raise InputError(
            f'{row.where}: write choices as ["one", "two"], or give each a column and list those in '
            f"data.columns.choices; found {written[:60]!r}"
        )
    marks: Any = None
    if isinstance(values, list) and values and all(isinstance(value, dict) for value in values):
        marks, values = [value.get("label") for value in values], [value.get("text") for value in values]
    elif isinstance(values, dict):  # ARC's {"text": [...], "label": [...]}, or {"A": ..., "B": ...}
        is_arc = isinstance(values.get("text"), list)
        marks, values = (values.get("label"), values["text"]) if is_arc else (list(values), list(values.values()))
    texts = [row.scalar(value, "choices") for value in values] if isinstance(values, list) else []
    while texts and not texts[-1]:
        texts.pop()
    if not isinstance(marks, list) or not any(mark is not None for mark in marks):
        marks = list(map(letter, range(len(texts))))
    found = {str(mark).upper(): text for mark, text in zip(marks, texts, strict=False)}
    if not (2 <= len(texts) == len(found) and all(texts)):
        raise InputError(f"{row.where}: expected 2 or more choices, none empty, not {str(values)[:80]}")
    return found


def readings(answer: str, choices: dict[str, str]) -> dict[str, int | None]:
    """The choice that the answer names if it is read as each of `ANSWER_KINDS`."""
    texts, marks = list(choices.values()), list(choices)
    spellings = [texts, _unmarked(texts), [f"{mark}. {text}" for mark, text in choices.items()]]
    by_text = [names.index(answer) for names in spellings if answer in names]
    by_text += [i for names in spellings for i, text in enumerate(names) if text.casefold() == answer.casefold()]
    mark = re.sub(r"(?i)^(option|choice)[ _]?", "", answer).strip("().").upper()
    index = int(found[1]) if (found := re.fullmatch(r"(\d{1,6})(\.0)?", answer)) else -1
    return {
        "text": by_text[0] if by_text else None,
        "letter": marks.index(mark) if mark in marks else None,
        "index0": index if 0 <= index < len(texts) else None,
        "index1": index - 1 if 1 <= index <= len(texts) else None,
    }


def settled(
    rows: Sequence[Row], answers: Sequence[str], choices: Sequence[dict[str, str]], kind: str
) -> list[tuple[str, tuple[str, ...]]]:
    """Each row's right letter and its choices. All answers are read in one way, as `2` may be a text or an index."""
    found: dict[str, list[int | None]] = {name: [] for name in ANSWER_KINDS if kind in (name, "auto")}
    for row, answer, options in zip(rows, answers, choices, strict=True):
        if not options:
            raise InputError(f"{row.where}: this row has no choices, and others do")
        for name, index in readings(answer, options).items():
            found.get(name, []).append(index)
    fitting = {name: tuple(indices) for name, indices in found.items() if None not in indices}
    if not fitting:
        name = min(found, key=lambda name: found[name].count(None))
        index = found[name].index(None)
        raise InputError(f"{rows[index].where}: the answer {answers[index]!r} is no choice's {name}")
    if len(set(fitting.values())) > 1:
        raise InputError(
            f"{rows[0].where}: the answers could be {' or '.join(fitting)}; say which with --config.data.answer_kind"
        )
    results = []
    for index, options in zip(next(iter(fitting.values())), choices, strict=True):
        texts = _unmarked(list(options.values()))
        # Of two equal choices only the first could win, and the answer may name the second.
        distinct = tuple(dict.fromkeys(texts))
        results.append((letter(distinct.index(texts[index or 0])), distinct))
    return results


def _unmarked(texts: list[str]) -> list[str]:
    """Choices that bring their own letters, as `(A) red` does, without them."""
    found = [match for match in map(_MARKED.fullmatch, texts) if match]
    is_marked = [match[1].upper() for match in found] == list(map(letter, range(len(texts))))
    return [match[2] for match in found] if is_marked else texts
