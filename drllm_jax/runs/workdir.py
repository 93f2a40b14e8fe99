"""A run's folder: its lock, its `config.json`, and the guard that keeps a search from being lost."""

import contextlib
import dataclasses
import importlib.metadata
from collections.abc import Iterator, Sequence
from typing import Any

import filelock

from drllm_jax import __version__
from drllm_jax.config import flatten, needs_search
from drllm_jax.errors import InputError
from drllm_jax.runs import migrations
from drllm_jax.runs.run import Run
from drllm_jax.storage import DamagedError, Folder, check_version
from drllm_jax.store import hosts, searches, shipped
from drllm_jax.store.searches import StoredSearch
from drllm_jax.store.shipped import Selection

_PARTS = {"search", "routers", "eval", "export", "report.html"}
# Only a run writes these.
_MARKS = (searches.IDENTITY, shipped.FILE, "search/trials", "routers/trials", "routers/progress")
_LIBRARIES = ("jax", "flax", "optax", "orbax-checkpoint", "transformers", "math-verify")
_SUBJECTS = {
    "model": "model",
    "tokenizer": "tokeniser (its vocabulary, chat template or stop tokens)",
    "questions": "questions (the data, its limits or the prompt)",
    "grader": "grader (or its code)",
}


@contextlib.contextmanager
def opened(run: Run, stages: Sequence[str]) -> Iterator[None]:
    """Locks, checks, migrates and describes the workdir. `stages` are those that will run."""
    with contextlib.ExitStack() as stack:

        def prepare() -> str | None:
            try:
                stack.enter_context(_locked(run.workdir))
                _prepare(run, set(stages))
            except InputError as error:
                return str(error)
            return None

        if refusal := hosts.agree(prepare):
            raise InputError(refusal)
        yield


@contextlib.contextmanager
def _locked(workdir: Folder) -> Iterator[None]:
    """The operating system releases the lock when its process dies. Object stores have no such lock."""
    with contextlib.ExitStack() as stack:
        if workdir.is_local:
            try:
                stack.enter_context(filelock.FileLock(f"{workdir.path}/.lock", timeout=0))
            except filelock.Timeout:
                raise InputError(f"another run is using {workdir}") from None
        yield


def _prepare(run: Run, stages: set[str]) -> None:
    workdir, trains = run.workdir, "train" in stages
    if search := migrations.find_search(run, _read_config(workdir)):
        _guard(run, search, is_needed="search" in stages or (trains and needs_search(run.config)))
        if search.code is None:  # from version 1, whose config.json is about to be replaced
            search.write(workdir)
    migrations.adopt_selection(run)
    if not trains and stages & {"evaluate", "export"}:
        run.selection()  # refuses other settings before they replace those in config.json
    _follow_model(run)
    versions = {"drllm_jax": __version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}
    workdir.write_record("config.json", {"config": run.config.to_dict(), "model": run.model, "versions": versions})


def _read_config(workdir: Folder) -> dict[str, Any] | None:
    """Refuses a folder that is not a run's."""
    is_marked = any(map(workdir.exists, _MARKS))
    if not workdir.exists("config.json"):
        if (taken := _PARTS & workdir.names()) and not is_marked:
            raise InputError(f"{workdir} is not a run's folder, and a run would replace its {min(taken)}")
        return None
    try:
        stored = workdir.read_json("config.json")
    except DamagedError as error:
        if not is_marked:
            raise DamagedError(f"{error}; choose another --workdir") from None
        hosts.warn(f"{workdir / 'config.json'} is damaged; making it again")
        return None
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise InputError(f"{workdir} has a config.json that is not a run's; choose another --workdir")
    check_version(stored, workdir)
    return stored


def _guard(run: Run, stored: StoredSearch, *, is_needed: bool) -> None:
    """A run that does not use the search may differ in the search's settings and grader."""
    own, free = run.search_identity, ("search.", "grader")
    if migrations.has_old_name(stored):  # new defaults may word or split the same data differently
        own, free = migrations.search_identity(run), ("search.", "questions")
    before, now = flatten(stored.identity), flatten(own)
    changed = [name for name in now if before.get(name) != now[name]]
    if changed := [name for name in changed if is_needed or not name.startswith(free)]:
        details = ", ".join(_SUBJECTS.get(name, f"{name} ({before.get(name)})") for name in changed)
        raise InputError(
            f"{run.workdir} holds a search made with other settings: {details}. It is left as it is; "
            f"choose another --workdir, restore those settings, or delete {run.workdir / 'search'}"
        )


def _follow_model(run: Run) -> None:
    """Records where the selection's model has moved to."""
    with contextlib.suppress(DamagedError):  # the train stage makes it again
        found = Selection.find(run.workdir)
        if found and all(found.model.get(name) == run.model[name] for name in ("fingerprint", "tokenizer")):
            moved = found.model | run.replicas.source.pinned()
            if moved != found.model:
                dataclasses.replace(found, model=moved).write(run.workdir)
