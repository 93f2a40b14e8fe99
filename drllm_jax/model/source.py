"""A Hugging Face model on disk or on the hub: its config, tokeniser files and tensors."""

import contextlib
import dataclasses
import functools
import json
import os
import pathlib
import re
from typing import Any, NamedTuple

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that safetensors asks it for)
import safetensors
import tqdm

from drllm_jax.errors import InputError, first_line

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", "LICENSE*", "NOTICE*", "USE_POLICY*"]
INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
ROUTER_PREFIX, GATES_PREFIX = "model.routers.", "model.gates."
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# Where a checkpoint with a vision tower keeps its text model, and what a text-only one calls that.
_TEXT_PREFIXES = {"model.language_model.": "model.", "language_model.": "", "lm_head.": "lm_head."}
# RoPE's frequencies follow from the config. `mtp` predicts further tokens, which transformers does not use.
_NOT_OF_THE_MODEL = re.compile(rf"{ROUTER_PREFIX}|{GATES_PREFIX}|mtp\.|.*rotary_emb\.inv_freq$")


class _NoBar(tqdm.tqdm):
    def __init__(self, *arguments: Any, **options: Any):
        options.pop("name", None)  # the hub's own addition
        super().__init__(*arguments, **options | {"disable": True})


class Stored(NamedTuple):
    file: pathlib.Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # as safetensors names it

    def open(self) -> Any:
        """A lazy slice. The file is mapped anew each time, so that pages already read leave memory."""
        return safetensors.safe_open(self.file, "numpy").get_slice(self.name)


@dataclasses.dataclass(frozen=True)
class Source:
    """Weights are fetched only once they are asked for."""

    name: str
    revision: str = ""

    @functools.cached_property
    def is_local(self) -> bool:
        return os.path.isdir(os.path.expanduser(self.name))

    @functools.cached_property
    def folder(self) -> pathlib.Path:
        if self.is_local:
            return pathlib.Path(self.name).expanduser().resolve()
        try:
            return self._download(_SMALL_FILES, self.revision, tqdm_class=_NoBar)
        except InputError:
            # Offline, what transformers has cached will do, although it lacks files such as the licence.
            if not (config := self._cached("config.json")):
                raise
            return config.parent

    def pinned(self) -> dict[str, str]:
        """Arguments for a `Source` that finds the same files later, and from any working directory."""
        if self.is_local:
            return {"name": str(self.folder), "revision": ""}
        return {"name": self.name, "revision": self.folder.name}

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {name} of the model {self.name}: {error}") from None

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @functools.cached_property
    def base_config(self) -> dict[str, Any]:
        """The stock text model's config. A routed export has a `model_type` of its own, and notes the original."""
        config = self.config
        if not (text := config.get("text_config")):
            return config | config.get("drllm", {}).get("base", {})
        shared = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype", "eos_token_id")
        outer = {name: config[name] for name in shared if config.get(name) is not None}
        if text.get("tie_word_embeddings") not in (None, outer.get("tie_word_embeddings")):
            # Which of the two counts has changed between versions of transformers, but the tensors tell.
            outer["tie_word_embeddings"] = HEAD not in self.tensors
        return text | outer

    @property
    def stop_tokens(self) -> frozenset[int]:
        """Where transformers' `generate` ends. A generation config replaces the model's whole."""
        name = "generation_config.json"
        ids = (self.read_json(name) if (self.folder / name).exists() else self.base_config).get("eos_token_id")
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @functools.cached_property
    def weight_files(self) -> list[pathlib.Path]:
        """As in transformers, a file that the config names goes first, then a single file, and then an index."""
        if (self.folder / "adapter_config.json").exists():
            raise InputError(f"the model {self.name} has an adapter_config.json; merge the adapter into its weights")
        if not self.is_local and not (self.folder / SINGLE_FILE).exists():
            with contextlib.suppress(InputError):  # offline, or there is none
                self._download([SINGLE_FILE], self.folder.name)
        is_sharded = (self.folder / INDEX_FILE).exists() and not (self.folder / SINGLE_FILE).exists()
        main = self.config.get("transformers_weights") or (INDEX_FILE if is_sharded else SINGLE_FILE)
        names = sorted(set(self.read_json(main)["weight_map"].values())) if main.endswith(".json") else [main]
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and not self.is_local:
            self._download(missing, self.folder.name)
        for name in missing:
            if not (self.folder / name).exists():
                raise InputError(f"the model {self.name} has no {name}; weights must be in safetensors")
        return [self.folder / name for name in names]

    @functools.cached_property
    def all_tensors(self) -> dict[str, Stored]:
        found = {}
        for path in self.weight_files:
            try:
                with safetensors.safe_open(path, "numpy") as opened:
                    for name in opened.keys():  # noqa: SIM118
                        part = opened.get_slice(name)
                        found[name] = Stored(path, name, tuple(part.get_shape()), part.get_dtype())
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is truncated or damaged ({error}); download it again") from None
        return found

    @functools.cached_property
    def tensors(self) -> dict[str, Stored]:
        """The base text model's tensors, by the names that its own checkpoint would give them."""
        prefixes = _TEXT_PREFIXES if "text_config" in self.config else {"": ""}
        renamed = {
            new + name.removeprefix(old): stored
            for name, stored in self.all_tensors.items()
            for old, new in prefixes.items()
            if name.startswith(old)
        }
        if HEAD in renamed and EMBEDDING not in renamed:  # a tied model may store either
            renamed[EMBEDDING] = renamed.pop(HEAD)
        return {name: stored for name, stored in renamed.items() if not _NOT_OF_THE_MODEL.match(name)}

    def _cached(self, name: str) -> pathlib.Path | None:
        try:
            path = huggingface_hub.try_to_load_from_cache(self.name, name, revision=self.revision or None)
        except ValueError:  # not a hub id
            return None
        return pathlib.Path(path) if isinstance(path, str) else None

    def _download(self, patterns: list[str], revision: str, **options: Any) -> pathlib.Path:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=revision or None, allow_patterns=patterns, **options
            )
        except huggingface_hub.errors.GatedRepoError:
            raise InputError(
                f"the model {self.name} is gated: accept its licence on huggingface.co, then set HF_TOKEN"
            ) from None
        except (OSError, ValueError) as error:
            raise InputError(
                f"the model {self.name!r} is no folder, and the hub did not supply it: {first_line(error)}"
            ) from None
        return pathlib.Path(folder)
