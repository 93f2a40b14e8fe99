"""Fills a decoder from Hugging Face tensors."""

from collections.abc import Callable

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from drllm_jax.errors import InputError
from drllm_jax.model.block import Block
from drllm_jax.model.decoder import Decoder, Vocabulary
from drllm_jax.model.sharding import sharding
from drllm_jax.model.source import ROUTER_PREFIX, Source
from drllm_jax.model.spec import Spec

_OUTER = {"embedding": "model.embed_tokens.weight", "norm": "model.norm.weight", "head": "lm_head.weight"}
_PROJECTIONS = {
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
_LAYER = {
    **{name: f"{path}.weight" for name, path in _PROJECTIONS.items()},
    **{f"{name}_bias": f"{path}.bias" for name, path in _PROJECTIONS.items()},
    "attention_norm": "input_layernorm.weight",
    "mlp_norm": "post_attention_layernorm.weight",
    "q_norm": "self_attn.q_norm.weight",
    "k_norm": "self_attn.k_norm.weight",
}


def tensor_shapes(spec: Spec) -> dict[str, tuple[int, ...]]:
    """Every tensor that the model needs, by its Hugging Face name."""
    return {_OUTER[name]: shape for name, shape in spec.outer_shapes().items()} | {
        f"model.layers.{layer}.{_LAYER[name]}": shape
        for layer in range(spec.num_layers)
        for name, shape in spec.layer_shapes().items()
    }


def build(spec: Spec, mesh: Mesh, make: Callable[[str, tuple[int, ...], NamedSharding], jax.Array]) -> Decoder:
    """A decoder whose weights come from `make(Hugging Face name, shape, sharding)`."""

    def weights(shapes: dict[str, tuple[int, ...]], names: dict[str, str], prefix: str = "") -> dict:
        return {name: make(prefix + names[name], shape, sharding(name, shape, mesh)) for name, shape in shapes.items()}

    blocks = [
        Block(spec, mesh, weights(spec.layer_shapes(), _LAYER, f"model.layers.{layer}."))
        for layer in range(spec.num_layers)
    ]
    return Decoder(Vocabulary(spec, mesh, weights(spec.outer_shapes(), _OUTER)), blocks)


def check_tensors(source: Source, spec: Spec) -> None:
    needed = tensor_shapes(spec)
    # Older checkpoints store RoPE's frequencies, which follow from the config. Exports add routers.
    found = {
        name
        for name in source.tensor_files
        if not name.endswith("rotary_emb.inv_freq") and not name.startswith(ROUTER_PREFIX)
    }
    head, embedding = _OUTER["head"], _OUTER["embedding"]
    if spec.tied and {head, embedding} <= found:
        if not np.array_equal(source.tensor(head)[:], source.tensor(embedding)[:]):
            raise InputError(f"{source.name} sets tie_word_embeddings, but {head} differs from {embedding}")
        found.remove(head)
    for problem, names in (("missing", needed.keys() - found), ("unused", found - needed.keys())):
        if names:
            raise InputError(f"{source.name} has {len(names)} {problem} tensor(s), such as {min(names)}")
    for name, shape in needed.items():
        tensor = source.tensor(name)
        if tuple(tensor.get_shape()) != shape or tensor.get_dtype() not in ("F32", "F16", "BF16"):
            raise InputError(
                f"{name} of {source.name} is {tensor.get_dtype()} {tensor.get_shape()}, "
                f"but its config.json needs floats of shape {list(shape)}"
            )


def load(source: Source, spec: Spec, dtype: np.dtype, mesh: Mesh) -> Decoder:
    """Each device's shard is read straight from the file, so the host holds one tensor at a time."""

    def read(name: str, shape: tuple[int, ...], placement: NamedSharding) -> jax.Array:
        tensor = source.tensor(name)
        return jax.make_array_from_callback(shape, placement, lambda index: tensor[index].astype(dtype, copy=False))

    return build(spec, mesh, read)
