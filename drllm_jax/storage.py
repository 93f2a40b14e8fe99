"""Files in a local folder or any fsspec file system, such as `gs://`. A file appears whole or not at all."""

import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import time
from collections.abc import Iterable, Iterator
from typing import IO, Any

import fsspec
import xxhash
from fsspec.implementations.local import LocalFileSystem

from drllm_jax.errors import InputError, first_line

# Of workdirs and exports. A change to what they store raises it, and adds a migration with a test.
FORMAT_VERSION = 2


class DamagedError(InputError):
    """A file is not as it was written."""


def check_version(record: dict[str, Any], where: object) -> None:
    if (version := record.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise InputError(f"{where} has format version {version}, and this drllm_jax reads 1 to {FORMAT_VERSION}")


def digest(*values: Any) -> str:
    """A name for JSON values that changes whenever they do."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:20]


def checksum(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def json_line(record: Any) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


class Folder:
    def __init__(self, location: str | os.PathLike[str]):
        self._location = os.fspath(location)
        try:
            self._fs, self.path = fsspec.url_to_fs(self._location)
        except (ImportError, ValueError) as error:
            raise InputError(f"cannot open {location}: {first_line(error)}") from None
        self.is_local = isinstance(self._fs, LocalFileSystem)

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self._location.removesuffix('/')}/{name}")

    def __str__(self) -> str:
        return self._location

    def exists(self, name: str = "") -> bool:
        self._fs.invalidate_cache()  # another host may have written since
        return self._fs.exists(self._at(name))

    def names(self) -> set[str]:
        paths = self._fs.ls(self.path, detail=False) if self.exists() else []
        return {path.rstrip("/").rsplit("/", 1)[-1] for path in paths}

    def wait_for(self, name: str) -> None:
        """Waits for another host. If that host dies, `jax.distributed` ends this process."""
        while not self.exists(name):
            time.sleep(0.5)

    def read(self, name: str) -> bytes:
        return self._fs.cat_file(self._at(name))

    def read_json(self, name: str) -> Any:
        return self._parse(self.read(name), name)

    def read_record(self, name: str, fields: Iterable[str] = ()) -> dict[str, Any]:
        """A JSON object with `fields`, in a format version that this release reads."""
        record = self.read_json(name)
        if isinstance(record, dict) and "format_version" in record:
            check_version(record, self / name)
            if record.keys() >= set(fields):
                return record
        raise DamagedError(f"{self / name} is damaged: it lacks fields")

    def checksum(self, name: str) -> str | None:
        """None if there is no such file."""
        if not self.exists(name):
            return None
        content = xxhash.xxh3_128()
        with self._fs.open(self._at(name), "rb") as file:
            while block := file.read(2**22):
                content.update(block)
        return content.hexdigest()

    def read_lines(self, name: str) -> Iterator[Any]:
        with self._fs.open(self._at(name), "rb") as file:
            yield from (self._parse(line, name) for line in file)

    def write(self, name: str, content: bytes) -> None:
        with self._writing(name) as file:
            file.write(content)

    def write_json(self, name: str, record: Any) -> None:
        self.write(name, json.dumps(record, ensure_ascii=False, indent=1).encode() + b"\n")

    def write_record(self, name: str, record: dict[str, Any]) -> None:
        self.write_json(name, {"format_version": FORMAT_VERSION, **record})

    def write_lines(self, name: str, records: Iterable[Any]) -> None:
        with self._writing(name) as file:
            for record in records:
                file.write(json_line(record))

    def upload(self, local: pathlib.Path) -> None:
        """Copies a local folder's files into this one."""
        for path in sorted(local.rglob("*")):
            if path.is_file():
                with path.open("rb") as source, self._writing(path.relative_to(local).as_posix()) as file:
                    shutil.copyfileobj(source, file)

    def download(self, local: pathlib.Path) -> None:
        for path in self._fs.find(self.path):
            target = local / path.removeprefix(self.path).lstrip("/")
            target.parent.mkdir(parents=True, exist_ok=True)
            self._fs.get_file(path, str(target))

    def move(self, name: str, target: "Folder") -> None:
        """Moves one file into another folder of the same file system."""
        if self.is_local:
            os.replace(self._at(name), target._at(name))
        else:
            self._fs.cp_file(self._at(name), target._at(name))
            self._fs.rm_file(self._at(name))

    def remove(self, name: str = "") -> None:
        # Not fsspec's `rm`, which would read brackets or stars in the workdir's name as a pattern.
        path = self._at(name)
        if self.is_local and os.path.islink(path):
            os.unlink(path)
        elif self.is_local and os.path.isdir(path):
            shutil.rmtree(path)
        else:
            for file in self._fs.find(path):
                self._fs.rm_file(file)

    def _at(self, name: str) -> str:
        return f"{self.path}/{name}" if name else self.path

    def _parse(self, content: bytes, name: str) -> Any:
        try:
            return json.loads(content)
        except ValueError as error:
            raise DamagedError(f"{self / name} is damaged: {error}") from None

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        target = self._at(name)
        if not self.is_local:
            # An object store shows nothing until the upload is committed.
            file = self._fs.open(target, "wb", autocommit=False)
            with file:
                yield file
            file.commit()
            return
        partial = pathlib.Path(f"{target}.partial")
        partial.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
