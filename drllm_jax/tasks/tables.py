"""Rows of a user's file, with every scalar kept as the text that was written."""

import functools
import gzip
import json
import pathlib
import re
import zlib
from collections.abc import Iterable, Iterator, Set
from typing import Any, NamedTuple

from drllm_jax.errors import InputError, first_line
from drllm_jax.tasks import delimited, hub
from drllm_jax.tasks.delimited import column_key

HUB_PREFIX = "hub:"
_JSON, _TABLES, _TEXT = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv", ".tab"), (".txt", ".text", ".md", "")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Records = Iterable[tuple[int, Any]]  # each with its line or row number


class Number(str):
    """A fraction as a typed format spells it. The writer chose the spelling, and not the user."""


class Row(NamedTuple):
    source: str  # such as "data.csv, line"
    number: int
    cells: dict[str, Any]  # by `column_key`

    @property
    def where(self) -> str:
        return f"{self.source} {self.number}"

    def get(self, column: str) -> Any:
        return self.cells.get(column_key(column))

    def scalar(self, value: Any, column: str) -> str:
        """`value`, which is or lies in the cell of `column`, as text. It is empty if missing."""
        if isinstance(value, list | dict | bytes):
            raise InputError(f"{self.where}: {column!r} must be text, not {str(value)[:60]}")
        if value is None or value != value:  # NaN is how pandas saves a missing cell
            return ""
        if _NOT_TEXT.search(text := str(value)):
            raise InputError(f"{self.where}: {column!r} holds a character that is not text")
        if isinstance(value, Number | float):
            return text.removesuffix(".0")
        # Pasted text brings no-break spaces, which no reply would match.
        return text.replace("\r\n", "\n").replace("\xa0", " ").strip()

    def text(self, column: str) -> str:
        return self.scalar(self.get(column), column)


class Table(NamedTuple):
    location: str
    columns: list[str]  # as the file spells them
    rows: list[Row]
    classes: dict[str, list[str]]  # the names that Hugging Face's `ClassLabel` gives to a column's numbers

    def require(self, column: str) -> None:
        count = [column_key(name) for name in self.columns].count(column_key(column))
        if not count:
            raise InputError(f"{self.location}: no column {column!r} among {self.columns}; see data.columns")
        if count > 1:
            raise InputError(f"{self.location}: more than one column {column_key(column)!r} among {self.columns}")


def read(location: str, split: str, expected: Set[str], encoding: str) -> Table:
    """The rows that are not blank. Plain text is one row, with the column `text`.

    `location` is a file, or `hub:NAME[:SUBSET[:SPLIT]]`. The column keys in `expected` help to find a header.
    """
    if location.startswith(HUB_PREFIX):
        name, subset, named_split, *_ = [*location.removeprefix(HUB_PREFIX).split(":"), "", ""]
        return _arrow(location, hub.from_hub(name, subset or None, named_split or split).with_format("arrow")[:])
    path = pathlib.Path(location).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {path} (a data set on the hub is written {HUB_PREFIX}NAME)")
    suffix = pathlib.Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix == ".parquet":
        return _parquet(location, path)
    if suffix not in (*_JSON, *_TABLES, *_TEXT):
        raise InputError(f"{path}: save the questions as JSON Lines (.jsonl), JSON, CSV, TSV, Parquet or text (.txt)")
    text = _decoded(path, encoding)
    if suffix in _JSON or (suffix in _TEXT and text.startswith('{"')):
        return _table(location, *_json(text, path))
    if suffix in _TEXT and not delimited.is_table(text, expected):
        return _table(location, "line", [(1, {"text": text})])
    header, records = delimited.read(text, str(path), expected)
    return _table(location, "line", records)._replace(columns=[name.strip() for name in header if name.strip()])


def _table(location: str, unit: str, records: Records) -> Table:
    source, rows = f"{location}, {unit}", []
    columns: dict[tuple[str, int], str] = {}
    for number, record in records:
        if not isinstance(record, dict):
            raise InputError(f"{source} {number}: expected an object with named fields, not {str(record)[:60]!r}")
        if any(value is not None and (not isinstance(value, str) or value.strip()) for value in record.values()):
            cells: dict[str, Any] = {}
            for name, value in record.items():
                key = column_key(name)
                columns.setdefault((key, key in cells), name)  # twice if one row has two spellings of it
                cells[key] = value
            rows.append(Row(source, number, cells))
    if not rows:
        raise InputError(f"{location} has no rows")
    return Table(location, list(columns.values()), rows, {})


def _decoded(path: pathlib.Path, encoding: str) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
            return file.read()
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{path} is not {encoding} text ({error}); save it as UTF-8, or set data.encoding") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"cannot unpack {path}: {first_line(error)}") from None


def _parquet(location: str, path: pathlib.Path) -> Table:
    import pyarrow.parquet

    try:
        return _arrow(location, pyarrow.parquet.read_table(path))
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None


def _arrow(location: str, table: Any) -> Table:
    import pyarrow

    def widened(kind: Any) -> tuple[Any, Any]:
        """Through text, so that a 32-bit 0.1 does not become 0.10000000149011612."""
        if pyarrow.types.is_list(kind):
            through, final = widened(kind.value_type)
            return pyarrow.list_(through), pyarrow.list_(final)
        return (pyarrow.string(), pyarrow.float64()) if pyarrow.types.is_float32(kind) else (kind, kind)

    described = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    classes = {column_key(name): kind["names"] for name, kind in described.items() if "names" in kind}
    columns = [functools.reduce(lambda c, kind: c.cast(kind), widened(c.type), c) for c in table.columns]
    batches = pyarrow.table(columns, names=table.column_names).to_batches(4096)
    records = enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    return _table(location, "row", records)._replace(classes=classes)


def _json(text: str, path: pathlib.Path) -> tuple[str, Records]:
    """An array, a table by columns as pandas writes it, or objects one after another, whatever the file's name."""
    values = list(_json_values(text, path))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict) and len(whole) > 1 and all(isinstance(part, dict) for part in whole.values()):
        indices = dict.fromkeys(index for part in whole.values() for index in part)
        whole = [{name: part.get(index) for name, part in whole.items()} for index in indices]
    elif isinstance(whole, dict):  # such as {"version": 1, "data": [...]}
        lists = [part for part in whole.values() if isinstance(part, list) and part and isinstance(part[0], dict)]
        whole = lists[0] if len(lists) == 1 and "messages" not in whole else None
    return ("item", enumerate(whole, 1)) if isinstance(whole, list) else ("line", values)


def _json_values(text: str, path: pathlib.Path) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(parse_int=str, parse_float=Number, parse_constant=lambda _: None)
    line, position, end, filled = 1, 0, 0, re.compile(r"\S")
    try:
        while found := filled.search(text, end):
            line, position = line + text.count("\n", position, found.start()), found.start()
            value, end = decoder.raw_decode(text, position)
            yield line, value
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path}, line {line}: invalid JSON ({error})") from None
