"""`drllm.json` lists an export's files, so that replacing or removing the export touches nobody else's."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from drllm_jax.errors import InputError
from drllm_jax.storage import FORMAT_VERSION, Folder

NAME, CARD, CONFIG = "drllm.json", "README.md", "config.json"
# Inside the export, so that files move within one file system even if the export is a symbolic link.
_STAGING = ".drllm-staging"
# What decides how a folder loads. Version 1 had no manifest, and wrote these beside the base model's licences.
_OF_A_MODEL = re.compile(
    r"README\.md|(generation_|tokenizer_)?config\.json|modeling_drllm\.py|tokenizer\.(json|model)|merges\.txt"
    r"|(special_tokens_map|added_tokens|vocab)\.json|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?"
)

# Each file's content is made only when it is written, so that one shard at a time is in memory.
Files = dict[str, Callable[[], bytes]]


def check(folder: Folder, copied: Iterable[str]) -> None:
    """Refuses a folder in which an export would overwrite, or be loaded with, a file that is not ours.

    `copied` names the files that an export takes over from its base model.
    """
    foreign = folder.names() - _owned(folder, copied)
    reserved = {*copied, "chat_template.jinja"}
    if taken := [name for name in foreign if name in reserved or _OF_A_MODEL.fullmatch(name)]:
        raise InputError(f"{folder / min(taken)} is no file of an export, and is in the way of one; move it elsewhere")


def replace(folder: Folder, files: Files, notes: dict[str, Any], copied: Iterable[str] = ()) -> None:
    """The old export stays whole until every new file is written. While files are renamed, nothing loads."""
    check(folder, copied)
    staging = folder / _STAGING
    staging.remove()
    try:
        for name, content in files.items():
            staging.write(name, content())
        staging.write_json(NAME, {"format_version": FORMAT_VERSION, "files": sorted(files), **notes})
        _remove_owned(folder, copied)
        for name in [NAME, *sorted(files, key=lambda name: name == CONFIG)]:
            staging.move(name, folder)
    finally:
        staging.remove()


def remove(folder: Folder, copied: Iterable[str]) -> None:
    _remove_owned(folder, copied)
    folder.remove(_STAGING)


def _remove_owned(folder: Folder, copied: Iterable[str]) -> None:
    """First goes what lets the folder load, and last what says whose the files are."""
    order = {CONFIG: -1, CARD: 1, NAME: 2}
    for name in sorted(_owned(folder, copied), key=lambda name: order.get(name, 0)):
        folder.remove(name)


def _owned(folder: Folder, copied: Iterable[str]) -> set[str]:
    names = folder.names()
    if NAME in names:
        try:
            return names & {NAME, *folder.read_json(NAME)["files"]}
        except (InputError, KeyError, TypeError):
            pass  # a damaged manifest still shows that the folder holds an export
    elif not (CARD in names and b"Made with drllm_jax" in folder.read(CARD)) and not (
        CONFIG in names and b'"drllm"' in folder.read(CONFIG)
    ):
        return set()
    return {name for name in names if name in {NAME, *copied} or _OF_A_MODEL.fullmatch(name)}
