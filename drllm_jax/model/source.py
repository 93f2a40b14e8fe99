"""A Hugging Face model on disk or on the hub: its config, tokeniser files and tensors."""

import dataclasses
import functools
import hashlib
import json
import os
import pathlib
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that safetensors asks it for)
import safetensors
import tqdm

from drllm_jax.errors import InputError, first_line

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model", "merges.txt", "LICENSE*", "NOTICE*", "USE_POLICY*"]
INDEX_FILE, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
ROUTER_PREFIX = "model.routers."


class _NoBar(tqdm.tqdm):
    def __init__(self, *arguments: Any, **options: Any):
        options.pop("name", None)  # the hub's own addition
        super().__init__(*arguments, **options | {"disable": True})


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
        return self._download(_SMALL_FILES, self.revision, tqdm_class=_NoBar)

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

    @property
    def base_config(self) -> dict[str, Any]:
        """The stock model's config. A routed export has a `model_type` of its own, and notes the original."""
        return self.config | self.config.get("drllm", {}).get("base", {})

    @property
    def stop_tokens(self) -> frozenset[int]:
        name = "generation_config.json"
        generation = self.read_json(name) if (self.folder / name).exists() else {}
        ids = generation.get("eos_token_id", self.config.get("eos_token_id"))
        return frozenset([ids] if isinstance(ids, int) else ids or ())

    @functools.cached_property
    def weight_files(self) -> list[pathlib.Path]:
        sharded = (self.folder / INDEX_FILE).exists()
        names = sorted(set(self.read_json(INDEX_FILE)["weight_map"].values())) if sharded else [SINGLE_FILE]
        missing = [name for name in names if not (self.folder / name).exists()]
        if missing and not self.is_local:
            self._download(missing, self.folder.name)
        for name in missing:
            if not (self.folder / name).exists():
                raise InputError(f"the model {self.name} has no {name}; weights must be in safetensors")
        return [self.folder / name for name in names]

    @functools.cached_property
    def tensor_files(self) -> dict[str, pathlib.Path]:
        files: dict[str, pathlib.Path] = {}
        for path in self.weight_files:
            try:
                with safetensors.safe_open(path, "numpy") as opened:
                    files |= dict.fromkeys(opened.keys(), path)
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is truncated or damaged ({error}); download it again") from None
        return files

    def tensor(self, name: str) -> Any:
        """A lazy slice. The file is mapped anew each time, so that pages already read leave memory."""
        return safetensors.safe_open(self.tensor_files[name], "numpy").get_slice(name)

    def fingerprint(self) -> str:
        """Tells fine-tunes apart without reading whole files: it hashes eight rows of every base tensor."""
        digest = hashlib.sha256()
        for name in sorted(name for name in self.tensor_files if not name.startswith(ROUTER_PREFIX)):
            tensor = self.tensor(name)
            rows, *columns = tensor.get_shape()
            starts = range(0, rows, max(rows // 8, 1))
            parts = [tensor[row : row + 1] for row in starts] if columns else [tensor[:]]
            digest.update(name.encode() + b"".join(part.astype("float32").tobytes() for part in parts))
        return digest.hexdigest()[:32]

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
