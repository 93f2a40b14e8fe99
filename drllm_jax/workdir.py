"""A run's folder: its lock, its `config.json`, and the guard that keeps a search from going stale."""

import contextlib
import importlib.metadata
from collections.abc import Iterator
from typing import Any

import filelock

from drllm_jax import __version__
from drllm_jax.config import flatten
from drllm_jax.errors import InputError
from drllm_jax.storage import FORMAT_VERSION, Folder, check_version

_PARTS = {"search", "routers", "eval", "export", "report.html"}
_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "transformers", "math-verify")


@contextlib.contextmanager
def locked(workdir: Folder) -> Iterator[None]:
    """The operating system releases the lock when its process dies. Object stores have no such lock."""
    with contextlib.ExitStack() as stack:
        if workdir.is_local:
            try:
                stack.enter_context(filelock.FileLock(f"{workdir.path}/.lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"another run is using {workdir}") from None
        yield


def check(workdir: Folder, search: dict[str, Any]) -> None:
    """Refuses a folder that is not a run's, or whose search was made from something other than `search`."""
    if not workdir.exists("config.json"):
        # Another host may have begun meanwhile, and it writes `config.json` first.
        if (taken := _PARTS & workdir.names()) and not workdir.exists("config.json"):
            raise InputError(f"{workdir} is not a run's folder, and a run would replace its {min(taken)}")
        return
    stored = workdir.read_json("config.json")
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise InputError(f"{workdir} has a config.json that is not a run's; choose another --workdir")
    check_version(stored, workdir)
    before, now = flatten(stored["search"]), flatten(search)
    changed = [name for name in now if before.get(name) != now[name]]
    if changed and ((workdir / "search/chunks").names() or workdir.exists("search/labels.jsonl")):
        details = ", ".join(
            name if name in ("model", "questions") else f"{name} ({before.get(name)})" for name in changed
        )
        raise InputError(
            f"{workdir} holds a search made with other settings: {details}. It is left as it is; "
            "choose another --workdir, or restore those settings"
            + (" (questions covers the data, its limits and the prompt)" if "questions" in changed else "")
        )


def describe(workdir: Folder, config: dict[str, Any], model: dict[str, str], search: dict[str, Any]) -> None:
    versions = {"drllm_jax": __version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
    record = {"format_version": FORMAT_VERSION, "config": config, "model": model, "search": search}
    workdir.write_json("config.json", record | {"versions": versions})
