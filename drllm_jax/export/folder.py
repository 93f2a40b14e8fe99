"""Writes exports, and reads their routers back. Neither needs torch."""

import functools
import importlib.resources
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import numpy as np
import safetensors.numpy

from drllm_jax.errors import InputError
from drllm_jax.inference import buckets
from drllm_jax.model import convert
from drllm_jax.model.router import Policy
from drllm_jax.model.source import INDEX_FILE, ROUTER_PREFIX, SINGLE_FILE, Source
from drllm_jax.model.spec import Spec
from drllm_jax.routes import Route
from drllm_jax.storage import FORMAT_VERSION, Folder, check_version
from drllm_jax.tasks.prompts import CHAT_SETTINGS, Tokenizer

_MODELLING = "modeling_drllm"
_COPIED = ("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
_LICENCES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
_SHARD_PARAMETERS = 2**29

# A tensor's size in parameters, and how to get it.
Tensors = dict[str, tuple[int, Callable[[], np.ndarray]]]


def write_routed(folder: Folder, source: Source, policy: Policy, notes: dict[str, Any]) -> None:
    """The base model with its routers, for `AutoModelForCausalLM` with `trust_remote_code=True`."""
    spec = Spec.from_config(source.base_config)
    name = f"Routed{spec.family.capitalize()}"
    _write_tensors(folder, _base_tensors(source, spec, (1,) * spec.num_layers) | _router_tensors(policy))
    _write_tokenizer(folder, source)
    modelling = importlib.resources.files(__package__) / f"{_MODELLING}.py"
    folder.write(modelling.name, modelling.read_bytes())
    classes = {
        "AutoConfig": f"{_MODELLING}.{name}Config",
        "AutoModelForCausalLM": f"{_MODELLING}.{name}ForCausalLM",
    }
    routed = {
        "model_type": f"drllm_{spec.family}",
        "architectures": [f"{name}ForCausalLM"],
        "auto_map": classes,
    }
    section = _section(policy, notes) | {"base": {"model_type": spec.family}}
    folder.write_json("config.json", _portable_config(source) | routed | {"drllm": section})


def write_routers(folder: Folder, policy: Policy, notes: dict[str, Any]) -> None:
    """The routers alone. `notes["model"]` names the base model that they need."""
    _write_tensors(folder, _router_tensors(policy))
    folder.write_json("config.json", {"model_type": "drllm_routers", "drllm": _section(policy, notes)})


def write_unrolled(folder: Folder, source: Source, route: Route) -> None:
    """A stock model whose layers are physically dropped or doubled."""
    _write_tensors(folder, _base_tensors(source, Spec.from_config(source.base_config), route))
    _write_tokenizer(folder, source)
    config = _portable_config(source)
    depth = {
        "num_hidden_layers": sum(route),
        "max_window_layers": sum(route),
        "layer_types": ["full_attention"] * sum(route),
    }
    folder.write_json("config.json", config | {key: value for key, value in depth.items() if key in config})


def remove(folder: Folder) -> None:
    """`config.json` is written last and removed first, so that a partial export never loads."""
    folder.remove("config.json")
    folder.remove()


def read(source: Source) -> tuple[Policy, dict[str, Any]] | None:
    """An export's policy and notes, or None for a stock model."""
    if (section := source.config.get("drllm")) is None:
        return None
    check_version(section, source.name)
    layers: dict[str, dict[int, np.ndarray]] = {}
    for name in source.tensor_files:
        if name.startswith(ROUTER_PREFIX):
            layer, key = name.removeprefix(ROUTER_PREFIX).split(".", 1)
            layers.setdefault(key, {})[int(layer)] = source.tensor(name)[:]
    settings = dict(section["policy"])
    count, sizes = settings.pop("layers"), settings.pop("sizes")
    needed = ["bias", *(f"linear{i}.{part}" for i in range(1, len(sizes)) for part in ("weight", "bias"))]
    needed += [f"domain.{part}" for part in ("mean", "scale", "limit") if settings["has_domain"]]
    del settings["has_domain"]
    try:
        arrays = {key: np.stack([layers[key][layer] for layer in range(count)]) for key in needed}
    except KeyError:
        raise InputError(f"{source.name} lacks some of its routers' tensors") from None
    return Policy.restore(arrays, settings), section


def _section(policy: Policy, notes: dict[str, Any]) -> dict[str, Any]:
    sizes = [policy.mlp[0].weight.shape[2], *(linear.weight.shape[1] for linear in policy.mlp)]
    shape = {"layers": policy.num_layers, "sizes": sizes, "has_domain": policy.domain is not None}
    return {"format_version": FORMAT_VERSION, "policy": policy.settings() | shape, **notes}


def _router_tensors(policy: Policy) -> Tensors:
    return {
        f"{ROUTER_PREFIX}{layer}.{name}": (part.size, part.copy)
        for name, array in policy.arrays().items()
        for layer, part in enumerate(array)
    }


def _base_tensors(source: Source, spec: Spec, route: Route) -> Tensors:
    origins = [layer for layer, count in enumerate(route) for _ in range(count)]
    tensors: Tensors = {}
    for name, shape in convert.tensor_shapes(spec).items():
        names = [name]
        if name.startswith("model.layers."):
            _, _, layer, rest = name.split(".", 3)
            names = [f"model.layers.{new}.{rest}" for new, old in enumerate(origins) if old == int(layer)]
        tensors |= dict.fromkeys(names, (math.prod(shape), functools.partial(_read_tensor, source, name)))
    return tensors


def _read_tensor(source: Source, name: str) -> np.ndarray:
    return source.tensor(name)[:]


def _write_tensors(folder: Folder, tensors: Tensors) -> None:
    names = list(tensors)
    shards = [names[part] for part in buckets.groups([size for size, _ in tensors.values()], _SHARD_PARAMETERS)]
    files: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else SINGLE_FILE
        # safetensors writes an array's memory as it lies, whatever its strides.
        arrays = {name: np.ascontiguousarray(tensors[name][1]()) for name in shard}
        folder.write(file, safetensors.numpy.save(arrays, metadata={"format": "pt"}))
        files |= dict.fromkeys(shard, file)
        total += sum(array.nbytes for array in arrays.values())
    if len(shards) > 1:
        folder.write_json(INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": files})


def _portable_config(source: Source) -> dict[str, Any]:
    """transformers 4 would read a config saved by 5 as theta 10000, so both spellings are written."""
    config = {
        key: value for key, value in source.base_config.items() if key not in ("drllm", "auto_map", "_name_or_path")
    }
    config["architectures"] = [f"{config['model_type'].capitalize()}ForCausalLM"]
    if (rope := config.get("rope_parameters")) and not config.get("rope_scaling"):
        config["rope_theta"] = rope.get("rope_theta", config.get("rope_theta", 10000.0))
        config["rope_scaling"] = None if rope.get("rope_type", "default") == "default" else rope
        if config["rope_scaling"] is None:
            del config["rope_scaling"]
    return config


def _write_tokenizer(folder: Folder, source: Source) -> None:
    for pattern in (*_COPIED, *_LICENCES):
        for path in filter(pathlib.Path.is_file, source.folder.glob(pattern)):
            folder.write(path.name, path.read_bytes())
    tokenizer = Tokenizer(source.folder, source.stop_tokens)
    settings = source.read_json("tokenizer_config.json")
    if settings.get("tokenizer_class") == "TokenizersBackend":  # a name that only transformers 5 knows
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if tokenizer.has_chat_template:
        # The routers saw prompts with these settings, so they become the template's defaults.
        template = tokenizer.hf.get_chat_template()
        defaults = "".join(
            f"{{% if {name} is not defined %}}{{% set {name} = {json.dumps(value)} %}}{{% endif %}}"
            for name, value in CHAT_SETTINGS.items()
            if name in template
        )
        settings["chat_template"] = defaults + template
    folder.write_json("tokenizer_config.json", settings)
    # Without the base model's sampling and repetition penalty: routes were chosen for greedy decoding.
    stops = sorted(tokenizer.stop_tokens)
    generation = {"eos_token_id": stops or None, "pad_token_id": tokenizer.hf.pad_token_id}
    folder.write_json("generation_config.json", generation | {"bos_token_id": source.config.get("bos_token_id")})
