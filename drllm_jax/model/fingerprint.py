"""Names a model by all of its weights, and by the settings that tensors do not show."""

import contextlib
import json
import pathlib

import numpy as np
import xxhash

from drllm_jax.model import backend
from drllm_jax.model.families import Spec
from drllm_jax.model.source import HEAD, Source, Stored
from drllm_jax.storage import Folder, digest

# Files from this size on have their hashes remembered, for as long as the file system says they are unchanged.
_REMEMBER_FROM_BYTES = 2**26
# Settings that leave the computation alone, that tensors show, or that exports spell anew. RoPE has its summary.
_IGNORED = (
    *("architectures", "auto_map", "drllm", "dtype", "torch_dtype", "transformers_version", "use_cache"),
    *("_name_or_path", "bos_token_id", "eos_token_id", "pad_token_id", "task_specific_params"),
    *("num_experts", "num_local_experts", "transformers_weights"),
    *("rope_parameters", "rope_scaling", "rope_theta", "rope_local_base_freq"),
)


def of(source: Source, spec: Spec) -> str:
    """It is the same however the tensors are divided among files, and so for a routed export too."""
    tensors = {name: stored for name, stored in source.tensors.items() if not (spec.tied and name == HEAD)}
    hashes = {file: _hashes(file, source) for file in {stored.file for stored in tensors.values()}}
    settings = {name: value for name, value in spec.given.items() if name not in _IGNORED}
    ropes = [spec.rope_summary(index) for index in range(spec.num_layers)]
    return digest({name: hashes[stored.file][stored.name] for name, stored in tensors.items()}, settings, ropes)


def _hashes(file: pathlib.Path, source: Source) -> dict[str, str]:
    status = file.stat()
    # A program can set the time of modification back, but not the time of change.
    key = digest(str(file.resolve()), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
    memo = Folder(backend.cache_folder() / "weights")
    with contextlib.suppress(OSError, ValueError):
        return json.loads(memo.read(f"{key}.json"))
    hashes = {name: _hash(stored) for name, stored in source.all_tensors.items() if stored.file == file}
    if status.st_size >= _REMEMBER_FROM_BYTES:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            memo.write_json(f"{key}.json", hashes)
    return hashes


def _hash(stored: Stored) -> str:
    return stored.dtype + xxhash.xxh3_128_hexdigest(stored.open()[...].reshape(-1).view(np.uint8).data)
