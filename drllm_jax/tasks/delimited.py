"""CSV and TSV: where the header is, what separates the cells, and whether quotes are syntax or text."""

import collections
import csv
import functools
import re
from collections.abc import Iterator, Sequence, Set
from typing import Any

from drllm_jax.errors import InputError

_SEPARATORS = "\t,;|"
_HEAD = 50  # lines that are searched for the header


@functools.lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().casefold()


def is_table(text: str, expected: Set[str]) -> bool:
    """Whether a file whose name does not tell holds a table, and not prose."""
    head = text[:100_000].split("\n")[:_HEAD]
    tabs = {line.strip().count("\t") for line in head[:-1] if line.strip()}
    return (len(tabs) == 1 and tabs != {0}) or _named_header(head[:5], expected) is not None


def read(text: str, path: str, expected: Set[str]) -> tuple[list[str], Iterator[tuple[int, dict[str, str]]]]:
    """The header, and each row with the number of its first line."""
    lines = [line + "\n" for line in text.split("\n")]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start, separator = _named_header(lines[:_HEAD], expected) or _shaped_header(lines[:_HEAD], expected)
    header = _cells(lines[start], separator)
    quoting = csv.QUOTE_NONE if separator == "\t" and _quotes_are_text(lines[start:]) else csv.QUOTE_MINIMAL
    return header, _rows(lines, start + 1, header, path, delimiter=separator, quoting=quoting)


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _named_header(head: Sequence[str], expected: Set[str]) -> tuple[int, str] | None:
    """The first line with the most expected names, if it has two, and the separator that parts them."""
    counts = {
        (index, separator): len(expected & set(map(column_key, _cells(line[:10_000], separator))))
        for index, line in enumerate(head)
        for separator in _SEPARATORS
    }
    best = max(counts, key=counts.__getitem__)
    return best if counts[best] > 1 else None


def _shaped_header(head: Sequence[str], expected: Set[str]) -> tuple[int, str]:
    """The first line that is as wide as most, under the separator that gives most lines one width."""
    first = next((index for index, line in enumerate(head) if line.strip()), 0)
    found = [(0, first, ",")]
    if column_key(head[first].strip('"\n')) not in expected:
        for separator in _SEPARATORS:
            rows = {index: _cells(line, separator) for index, line in enumerate(head)}
            widths = {index: len(row) for index, row in rows.items() if sum(bool(cell.strip()) for cell in row) > 1}
            for width, count in collections.Counter(widths.values()).most_common(1):
                # Rows may hold a stray separator, so a line with an expected name goes first.
                named = [index for index in widths if index < 5 and expected & set(map(column_key, rows[index]))]
                start = min([*named, *(index for index in widths if widths[index] == width)])
                found.append((count + _HEAD * (start in named), start, separator))
    return max(found, key=lambda candidate: candidate[0])[1:]


def _quotes_are_text(lines: Sequence[str]) -> bool:
    """TSV has no quoting, yet spreadsheets and pandas quote as in CSV. True if none of them wrote these lines."""
    filled = [line for line in lines if line.strip()]
    if not filled or '"' in filled[0] or not all("\t" in line for line in filled):
        return False
    typed = [cell for line in filled if '"' in line for cell in line.rstrip("\n").split("\t") if '"' in cell]
    try:
        parsed = [cell for row in csv.reader(filled, delimiter="\t", strict=True) for cell in row]
    except csv.Error:
        return True
    if any("\t" in cell or "\n" in cell for cell in parsed):  # unless a lone quote has swallowed its neighbours
        return len({line.count("\t") for line in filled}) == 1
    return not all(cell.startswith('"') and re.search('[",]', cell[1:-1]) for cell in typed)


def _rows(
    lines: Sequence[str], start: int, header: list[str], path: str, **dialect: Any
) -> Iterator[tuple[int, dict[str, str]]]:
    reader, separator = csv.reader(lines[start:], skipinitialspace=True, strict=True, **dialect), dialect["delimiter"]
    named = max((index + 1 for index, name in enumerate(header) if name.strip()), default=0)
    number = start + 1
    try:
        for cells in reader:
            spanned = lines[number - 1 : start + reader.line_num]
            if any(cell.strip() for cell in cells[named:]):
                raise InputError(
                    f"{path}, line {number}: more cells than the header names; quote text that holds {separator!r}"
                )
            is_whole_rows = len(spanned) > 1 and all(line.count(separator) == len(header) - 1 > 0 for line in spanned)
            if is_whole_rows and '"' in spanned[0].strip().split(separator):
                raise InputError(f'{path}, line {number}: a lone quote joins {len(spanned)} rows; write it as """"')
            if cells != header:  # joined files repeat it
                yield number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            number += len(spanned)
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: unbalanced quotes ({error})") from None
