"""Whether a file's answers are classes, and what those are called."""

import collections
import re
import unicodedata
from collections.abc import Collection, Sequence

from drllm_jax.errors import InputError

_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_MOST, _LONGEST = 1000, 100  # classes, and characters in one's name


def are_classes(answers: Sequence[str], *, named_so: bool) -> bool:
    """A column that is `named_so` needs only to repeat itself. Any other must look like a closed set."""
    counts = collections.Counter(map(_key, answers))
    if len(counts) > _MOST or max(map(len, counts)) > _LONGEST:
        return False
    if named_so:
        return len(counts) <= max(0.8 * len(answers), 2)
    # The share of answers that occur once estimates how often a new question would need a new class.
    is_closed = sum(count == 1 for count in counts.values()) <= 0.02 * len(answers)
    return is_closed and 2 <= len(counts) <= len(answers) / 4 and (len(counts) <= 10 or not are_numbers(counts))


def are_numbers(labels: Collection[str]) -> bool:
    return all(map(_NUMBER.fullmatch, labels))


def named(answers: Sequence[str], listed: str, known: Sequence[str]) -> tuple[list[str], tuple[str, ...]]:
    """Each answer as its label, and the label set.

    `listed` is `data.labels`. Without it, `known` may name the numbers from 0 up.
    """
    spellings: dict[str, str] = {}
    for answer, _ in collections.Counter(answers).most_common():
        spellings.setdefault(_key(answer), _tidy(answer))
    codes = sorted(spellings, key=float) if are_numbers(spellings) else sorted(spellings)
    if listed:
        names = _listed(listed, codes)
    elif known:
        names = {str(code): name for code, name in enumerate(known)}
    else:
        names = {code: spellings[code] for code in codes}
    if missing := [spellings[code] for code in codes if code not in names]:
        raise InputError(f"the label {missing[0]!r} has no name; name each with --config.data.labels=CODE=NAME,...")
    return [names[_key(answer)] for answer in answers], tuple(dict.fromkeys(names.values()))


def _listed(listed: str, codes: list[str]) -> dict[str, str]:
    items = [item.strip() for item in listed.split(",") if item.strip()]
    if all("=" in item for item in items):
        names = {_key(code): _tidy(name) for code, _, name in (item.partition("=") for item in items)}
        if all(names.values()) and len(names) == len(items):
            return names
    elif len(set(map(_key, items))) == len(items) and not any("=" in item for item in items):
        if set(codes) <= set(map(_key, items)):
            return {_key(item): item for item in items}
        if are_numbers(codes) and len(codes) == len(items):
            return dict(zip(codes, items, strict=True))
        if "0" in codes and set(codes) <= set(map(str, range(len(items)))):  # the file lacks some classes
            return {str(code): item for code, item in enumerate(items)}
    example = ",".join(f"{code}=NAME" for code in codes[:3]) + (",..." if len(codes) > 3 else "")
    raise InputError(f"data.labels={listed} does not name each of the {len(codes)} labels once; write {example}")


def _tidy(answer: str) -> str:
    """One line, and a whole number without the `.0` that pandas gives it."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(answer.split()))


def _key(answer: str) -> str:
    """Equal for the ways in which people type one label."""
    return unicodedata.normalize("NFKC", _tidy(answer)).casefold().removesuffix(".") or answer
