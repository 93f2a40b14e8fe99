"""What each format of export holds, and reading its policy back. Neither needs torch."""

import functools
import importlib.resources
import json
from typing import Any

from drllm_jax import routes
from drllm_jax.errors import InputError
from drllm_jax.export import manifest, tensors
from drllm_jax.export import tokenizer as tokenizers
from drllm_jax.export.manifest import CONFIG, Files
from drllm_jax.model.families import Spec, spec_of
from drllm_jax.model.source import Source
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.storage import FORMAT_VERSION, check_version
from drllm_jax.tasks.tokenizer import Tokenizer

_MODELLING = "modeling_drllm"
_FAMILY_CLASSES = """

# The model type is its own, so that loading without this file fails instead of running dense.
class {config}(transformers.{stock}.config_class):
    model_type = "{model_type}"


class {model}(RoutedCausalLM, transformers.{stock}):
    config_class = {config}
"""
# `pipeline` in transformers 4 samples whatever the generation config says, unless it finds this.
_GREEDY_PIPELINE = {"task_specific_params": {"text-generation": {"do_sample": False}}}
# What `config.json` says of a policy's shape, beside its settings.
_SHAPE = ("layers", "sizes", "has_domain", "profiles", "ending", "depths")


def routed(source: Source, policy: Policy) -> Files:
    """The base model with its policy, for `AutoModelForCausalLM` with `trust_remote_code=True`.

    It keeps the layers that the policy skips, since a prompt that falls back runs them.
    """
    spec = spec_of(source.base_config)
    model, model_type = f"Routed{spec.architecture}", f"drllm_{spec.model_type}"
    config = model.removesuffix("ForCausalLM") + "Config"
    code = (importlib.resources.files(__package__) / f"{_MODELLING}.py").read_text()
    code += _FAMILY_CLASSES.format(config=config, model=model, model_type=model_type, stock=spec.architecture)
    outlets = {"outlets": [spec.outlets(layer) for layer in range(spec.num_layers)]} if policy.gates else {}
    own = {
        "model_type": model_type,
        # `transformers serve` looks a named architecture up among its own, and only otherwise follows `auto_map`.
        "architectures": None,
        "auto_map": {"AutoConfig": f"{_MODELLING}.{config}", "AutoModelForCausalLM": f"{_MODELLING}.{model}"},
        "drllm": _section(policy) | outlets | {"base": {"model_type": spec.model_type}},
    }
    files = tensors.files(_tensors(source, policy, "routed")) | {f"{_MODELLING}.py": code.encode}
    return files | _described(source, _stock_config(spec) | own, [])


def routers(policy: Policy) -> Files:
    """The policy alone. The manifest's `model` names the base model that it needs."""
    config = {"model_type": "drllm_routers", "drllm": _section(policy)}
    return tensors.files(tensors.of_policy(policy)) | {CONFIG: _json(config)}


def unrolled(source: Source, plan: Plan, labels: list[list[int]]) -> Files:
    """A stock model with one plan built in. `labels` holds the tokens of its only replies, if it is a classifier."""
    spec = spec_of(source.base_config)
    config = _stock_config(spec) | spec.unrolled_config(tensors.origins(plan.route))
    if set(config.get("layer_types") or ()) == {"linear_attention"}:
        config["use_cache"] = False  # transformers' cache needs at least one attention layer
    return tensors.files(tensors.of_model(source, spec, plan)) | _described(source, config, labels)


def size(source: Source, policy: Policy, kind: str) -> int:
    """The bytes of an export's tensors, without writing it. `unrolled` needs a policy with an only plan."""
    return sum(tensor.nbytes for tensor in _tensors(source, policy, kind).values())


def read(source: Source) -> tuple[Policy | None, dict[str, Any]] | None:
    """An export's policy and notes, or None for any other model. A stock export has notes but no policy.

    The notes hold `prompts`, and also `model` if the export lacks its base model.
    """
    section = source.config.get("drllm")
    listed = source.read_json(manifest.NAME) if (source.folder / manifest.NAME).exists() else None
    if section is None and listed is None:
        return None
    record = (section or {}) | (listed or {})  # version 1 had no manifest
    check_version(record, source.name)
    notes = {"prompts": record.get("prompts", {})}
    if section is None:
        return None, notes
    if "base" not in section:
        if "model" not in record:
            raise InputError(f"{source.name} lacks {manifest.NAME}, which names its base model")
        notes["model"] = record["model"]
    return _read_policy(source, section["policy"]), notes


def _read_policy(source: Source, described: dict[str, Any]) -> Policy:
    settings = {name: value for name, value in described.items() if name not in _SHAPE}
    try:
        policy = Policy.restore(tensors.policy_arrays(source, described["layers"]), settings)
        if _section(policy)["policy"] == described:
            return policy
    except (KeyError, IndexError, TypeError):
        pass
    raise InputError(f"{source.name} lacks some of its routers' or gates' tensors")


def _section(policy: Policy) -> dict[str, Any]:
    shape: dict[str, Any] = {"layers": policy.num_layers}
    if policy.gates:
        shape["profiles"], shape["ending"] = policy.gates.endings.shape
        if policy.gates.preference is not None:
            shape["depths"] = policy.gates.preference.shape[1]
    if policy.routers:
        mlp = policy.routers.mlp
        shape["sizes"] = [mlp[0].weight.shape[2], *(linear.weight.shape[1] for linear in mlp)]
        shape["has_domain"] = policy.routers.domain is not None
    return {"format_version": FORMAT_VERSION, "policy": policy.settings() | shape}


def _tensors(source: Source, policy: Policy, kind: str) -> dict[str, tensors.Tensor]:
    if kind == "routers":
        return tensors.of_policy(policy)
    spec = spec_of(source.base_config)
    if kind == "routed":
        return tensors.of_model(source, spec, Plan(routes.dense(spec.num_layers))) | tensors.of_policy(policy)
    assert policy.only_plan
    return tensors.of_model(source, spec, policy.only_plan)


def _stock_config(spec: Spec) -> dict[str, Any]:
    """transformers 4 would read a config saved by 5 as theta 10000 and 128 experts, so both spellings are written."""
    config = {key: value for key, value in spec.given.items() if key not in ("drllm", "auto_map", "_name_or_path")}
    config |= {"architectures": [spec.architecture], "use_cache": True, **_GREEDY_PIPELINE}
    if "num_local_experts" in config:
        config["num_experts"] = config["num_local_experts"]
    if (rope := config.get("rope_parameters")) and not config.get("rope_scaling"):
        if "rope_theta" in rope.get("sliding_attention", {}):
            config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        rope = rope.get("full_attention", rope)
        config |= {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
        config.pop("rope_scaling", None)
        config |= {"rope_scaling": rope} if rope.get("rope_type", "default") != "default" else {}
    return config


def _described(source: Source, config: dict[str, Any], labels: list[list[int]]) -> Files:
    """A whole model's files, but for its tensors and code."""
    tokenizer = Tokenizer(source.folder, source.stop_tokens, spec_of(source.base_config).vocab)
    generation = tokenizers.generation(source, tokenizer, labels) | {"use_cache": config["use_cache"]}
    files: Files = {name: (source.folder / name).read_bytes for name in tokenizers.copied(source)}
    return files | {
        "tokenizer_config.json": _json(tokenizers.settings(source, tokenizer)),
        "generation_config.json": _json(generation),
        CONFIG: _json(config),
    }


def _json(record: Any) -> functools.partial[bytes]:
    return functools.partial(str.encode, json.dumps(record, ensure_ascii=False, indent=1) + "\n")
