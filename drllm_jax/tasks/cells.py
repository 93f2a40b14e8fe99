"""What one cell may hold: a list, several answers, or a conversation."""

import ast
import decimal
import json
import re
from typing import Any

from drllm_jax.errors import InputError
from drllm_jax.tasks.tables import Number, Row

Turns = tuple[tuple[str, str], ...]  # (role, text)

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_ITEM = re.compile(rf"({_QUOTED})|([-+]?[\d.]+(?:e[-+]?\d+)?)")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot"), "assistant"),
}


def parsed(text: str) -> list[Any] | dict[Any, Any] | None:
    """The list or dictionary that JSON, pandas or NumPy wrote into a cell, with its numbers as written."""
    items, rest = _ITEM.findall(text), _ITEM.sub("", text)
    try:
        if not items or not re.fullmatch(r"[\[(]?[\s,]*[\])]?", rest):
            value = _structure(text)
            return value if isinstance(value, list | dict) else None
        bare = re.sub(_QUOTED, "''", text)
        # In `1,500, 2,500` a comma may part two items, or the digits of one.
        is_unclear = re.search(r"\d,\d", bare) and re.search(r"[,\d] ", bare)
        if is_unclear or (text[0] not in "[(" and any(number for _, number in items)):
            return None
        return [number or _structure(quoted) for quoted, number in items]
    except (ValueError, SyntaxError, TypeError, RecursionError):
        return None


def _structure(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except ValueError:
        return ast.literal_eval(text)  # this evaluates no code


def answers(row: Row, column: str, *, may_be_written_list: bool) -> tuple[str, ...]:
    """Every right answer in a cell, the main one first."""
    value = row.get(column)
    if may_be_written_list and isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = value if (listed := parsed(value.strip())) is None else listed
    items = [item for part in _unwrapped(value) for item in _unwrapped(part)]
    texts = [text for item in items for text in (row.scalar(item, column), *_spellings(item))]
    return tuple(dict.fromkeys(filter(None, texts)))


def _unwrapped(value: Any) -> list[Any]:
    """SQuAD writes {"text": [...]}, and TriviaQA {"value": ..., "aliases": [...]}."""
    if isinstance(value, dict) and value.keys() & {"text", "value", "aliases"}:
        return [value.get(name) for name in ("text", "value", "aliases")]
    return value if isinstance(value, list) else [value]


def _spellings(value: Any) -> tuple[str, ...]:
    """A typed value has no spelling of the user's, so each usual one is right."""
    if isinstance(value, bool):
        return (json.dumps(value),)
    if isinstance(value, Number | float) and abs((number := decimal.Decimal(str(value))).adjusted()) < 20:
        return (str(value), format(number.normalize(), "f")) if number.is_finite() else ()
    return ()


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def turns(row: Row, column: str) -> Turns:
    """Messages as OpenAI and ShareGPT write them."""
    value = row.get(column)
    messages = parsed(value.strip()) if isinstance(value, str) else value
    if not (isinstance(messages, list) and messages and all(isinstance(message, dict) for message in messages)):
        raise InputError(f'{row.where}: {column!r} must list messages like {{"role": "user", "content": "Hello"}}')
    return tuple(_turn({str(key).strip().lower(): part for key, part in m.items()}, row, column) for m in messages)


def _turn(message: dict[str, Any], row: Row, column: str) -> tuple[str, str]:
    role = str(message.get("role") or message.get("from") or "").strip().lower()
    if role not in _ROLES:
        raise InputError(f"{row.where}: a message's role must be system, user or assistant, not {role!r}")
    content = next((message[key] for key in ("content", "value", "text") if message.get(key) is not None), None)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
        content = "\n".join(str(part["text"]) for part in content)
    if not (text := row.scalar(content, column)) and _ROLES[role] != "system":
        raise InputError(f"{row.where}: a message from the {role} has no text")
    return _ROLES[role], text
