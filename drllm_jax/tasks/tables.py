"""Rows of a user's file, with every scalar kept as the text that was written."""

import csv
import io
import json
import pathlib
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from drllm_jax.errors import InputError, first_line
from drllm_jax.tasks import hub

HUB_PREFIX = "hub:"
_SEPARATORS = ",;\t|"
_FORMATS = "JSON Lines (.jsonl), JSON, CSV, TSV or Parquet"


class Row(NamedTuple):
    where: str  # such as "data.csv, line 7"
    number: int
    cells: dict[str, Any]  # by `column_key`


def column_key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", name).strip().casefold()


def read(location: str, split: str, required: Sequence[str], encoding: str) -> list[Row]:
    """The rows that are not blank. `location` is a file, or `hub:NAME[:SUBSET[:SPLIT]]`."""
    if location.startswith(HUB_PREFIX):
        name, subset, named_split, *_ = [*location.removeprefix(HUB_PREFIX).split(":"), "", ""]
        unit, numbered = "row", list(enumerate(hub.from_hub(name, subset or None, named_split or split), 1))
    else:
        unit, numbered = _read_file(pathlib.Path(location).expanduser(), required, encoding)
    rows = []
    for number, record in numbered:
        where = f"{location}, {unit} {number}"
        if not isinstance(record, dict):
            raise InputError(f"{where}: expected an object with named fields, not {str(record)[:60]!r}")
        if any(value is not None and str(value).strip() for value in record.values()):
            _check_columns(list(record), required, where)
            rows.append(Row(where, number, {column_key(name): value for name, value in record.items()}))
    if not rows:
        raise InputError(f"{location} has no rows")
    return rows


def _check_columns(names: Sequence[str], required: Sequence[str], where: str) -> None:
    keys = [column_key(name) for name in names]
    for name in required:
        if (count := keys.count(column_key(name))) != 1:
            problem = "more than one" if count else "no"
            raise InputError(f"{where}: {problem} column {name!r} among {list(names)}; see data.columns")


def _read_file(path: pathlib.Path, required: Sequence[str], encoding: str) -> tuple[str, list[tuple[int, Any]]]:
    suffix = path.suffix.lower()
    if not path.is_file():
        raise InputError(f"there is no file {path} (a data set on the hub is written {HUB_PREFIX}NAME)")
    if suffix == ".parquet":
        import pyarrow.parquet

        try:
            return "row", list(enumerate(pyarrow.parquet.read_table(path).to_pylist(), 1))
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt"):
        raise InputError(f"{path}: save the questions as {_FORMATS}")
    try:
        text = path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} is not {encoding} text ({error}); save it as UTF-8, or set data.encoding") from None
    if "json" not in suffix:
        return "line", list(_delimited(text, path, required))
    return _json(text, path)


def _json(text: str, path: pathlib.Path) -> tuple[str, list[tuple[int, Any]]]:
    """An array, or objects one after another, whatever the file's name suggests."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    values, line, position, filled = [], 1, 0, re.compile(r"\S")
    try:
        end = 0
        while found := filled.search(text, end):
            line, position = line + text.count("\n", position, found.start()), found.start()
            value, end = decoder.raw_decode(text, position)
            values.append((line, value))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {line}: invalid JSON ({error})") from None
    if len(values) == 1:
        whole = values[0][1]
        wrapped = isinstance(whole, dict) and len(whole) == 1  # such as {"data": [...]}
        if isinstance(rows := next(iter(whole.values())) if wrapped else whole, list):
            return "item", list(enumerate(rows, 1))
    return "line", values


def _delimited(text: str, path: pathlib.Path, required: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """The header is the first line that names the required columns, which also settles the separator."""
    lines = io.StringIO(text).readlines()
    wanted = {column_key(name) for name in required}
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    headers = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:50], 1)
        for separator in _SEPARATORS
    ]
    if not headers:
        return
    first, separator, header = max(
        headers, key=lambda found: (len(wanted & set(map(column_key, found[2]))), len(found[2]) > 1)
    )
    _check_columns(header, required, f"{path}, line {first}")
    reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True, strict=True)
    named = max(index for index, name in enumerate(header) if name.strip()) + 1
    number = first + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[named:]):
                raise InputError(
                    f"{path}, line {number}: more cells than the header names; quote text that holds {separator!r}"
                )
            if cells != header:  # joined files repeat it
                yield number, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
            number = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: unbalanced quotes ({error})") from None
