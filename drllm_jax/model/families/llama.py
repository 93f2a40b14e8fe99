"""Llama 2 and 3, and SmolLM2. Every other family says how it differs from this one."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from drllm_jax.errors import InputError
from drllm_jax.model.layers import MLP, Attention, Layer, RMSNorm, Vocabulary
from drllm_jax.model.rope import Rope
from drllm_jax.model.transformer import Transformer
from drllm_jax.model.weights import Weights


class Config(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise InputError(f"the model's config.json lacks {name!r}")


class Llama:
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    # transformers' values for what a config.json leaves out.
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}
    # The config's name for the activation, the values that mean this one, and the function.
    activation: ClassVar[tuple[str, tuple[str, ...], Callable[..., Any]]] = (
        "hidden_act",
        ("silu", "swish"),
        jax.nn.silu,
    )
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention",)
    # Settings that would change the output. Llama's layers ignore a window, but transformers' cache does not.
    refused: ClassVar[tuple[str, ...]] = ("sliding_window",)
    has_qk_norm = False
    norm_offset = 0.0  # added to a norm's weight

    def __init__(self, config: dict[str, Any]):
        self.given, self.config = config, Config(self.defaults | config)
        config = self.config
        self.num_layers, self.width, self.vocab = (
            config["num_hidden_layers"],
            config["hidden_size"],
            config["vocab_size"],
        )
        self.heads, self.context = config["num_attention_heads"], config["max_position_embeddings"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_dim = config.get("head_dim") or self.width // self.heads
        self.norm_eps, self.tied = config.get("rms_norm_eps", 1e-6), config.get("tie_word_embeddings", False)
        self.kinds = config.get("layer_types") or [self.default_kind(index) for index in range(self.num_layers)]
        self._refuse_unsupported()

    # What a layer computes.

    def default_kind(self, index: int) -> str:
        """A layer's entry of `layer_types`, where the config has no such list."""
        return "full_attention"

    def window(self, index: int) -> int:
        return (self.config["sliding_window"] or 0) if self.kinds[index] == "sliding_attention" else 0

    def rope_settings(self, index: int) -> dict[str, Any]:
        """Reads both spellings: `rope_theta` with `rope_scaling`, and transformers 5's `rope_parameters`."""
        config = self.config
        outer = {name: config[name] for name in ("rope_theta", "partial_rotary_factor") if config.get(name)}
        return {"rope_theta": 10000.0} | outer | (config.get("rope_scaling") or config.get("rope_parameters") or {})

    def rope(self, index: int) -> Rope | None:
        settings = self.rope_settings(index)
        if settings.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in self.defaults:
            raise InputError("the model's partial_rotary_factor is not supported")
        if original := self.config.get("original_max_position_embeddings"):
            settings |= {"original_max_position_embeddings": original}
        return Rope.from_settings(settings, self.head_dim, self.context)

    def has_bias(self, projection: str) -> bool:
        """For "qkv", "o" or "mlp"."""
        return bool(self.config.get("mlp_bias" if projection == "mlp" else "attention_bias"))

    @property
    def attention_scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def embedding_scale(self) -> float:
        return 1.0

    # The modules, and the names of their weights.

    def norm(self, weights: Weights, name: str, size: int = 0) -> RMSNorm:
        return RMSNorm(weights.array(f"{name}.weight", (size or self.width,)), self.norm_eps, self.norm_offset)

    def attention(self, weights: Weights, index: int, kind: type[Attention] = Attention, q_parts: int = 1) -> Any:
        weights, q, kv = weights / "self_attn", self.heads * self.head_dim, self.kv_heads * self.head_dim
        sizes = {"q_proj": q_parts * q, "k_proj": kv, "v_proj": kv}
        return kind(
            weights.projections(sizes, self.width, bias=self.has_bias("qkv")),
            weights.linear("o_proj", self.width, q, bias=self.has_bias("o")),
            head_dim=self.head_dim,
            scale=self.attention_scale,
            rope=self.rope(index),
            window=self.window(index),
            norms=(self.norm(weights, "q_norm", self.head_dim), self.norm(weights, "k_norm", self.head_dim))
            if self.has_qk_norm
            else None,
            dtype=weights.dtype,
            mesh=weights.mesh,
        )

    def mlp(self, weights: Weights, index: int) -> Any:
        weights, inner, bias = weights / "mlp", self.config["intermediate_size"], self.has_bias("mlp")
        gate_up = weights.projections({"gate_proj": inner, "up_proj": inner}, self.width, bias=bias)
        return MLP(gate_up, weights.linear("down_proj", self.width, inner, bias=bias), self.activation[2])

    def layer(self, weights: Weights, index: int) -> Layer:
        first, second = (self.norm(weights, name) for name in ("input_layernorm", "post_attention_layernorm"))
        return Layer(first, self.attention(weights, index), second, self.mlp(weights, index), weights.mesh)

    def build(self, weights: Weights) -> Transformer:
        def table(name: str) -> Any:
            return weights.linear(name, self.vocab, self.width, rule="widening")

        layers = [self.layer(weights / f"model.layers.{index}", index) for index in range(self.num_layers)]
        embedding, head = table("model.embed_tokens"), None if self.tied else table("lm_head")
        norm = self.norm(weights, "model.norm")
        return Transformer(Vocabulary(embedding, self.embedding_scale, norm, head, weights.mesh), layers)

    # What exports need.

    def outlets(self, index: int) -> tuple[str, str]:
        """transformers' modules whose outputs the layer adds to the residual stream, and gates scale."""
        return "self_attn.o_proj", "mlp"

    def fold(self, tensor: np.ndarray, gate: np.ndarray) -> np.ndarray:
        """A weight or bias of an outlet's last map, with the gate multiplied in."""
        return (tensor.T * gate).T

    def unrolled_config(self, origins: list[int]) -> dict[str, Any]:
        """The settings that change in a stock model whose layers are this one's `origins`."""
        has_kinds = "layer_types" in self.config or len(set(self.layer_kinds)) > 1
        kinds = {"layer_types": [self.kinds[index] for index in origins]} if has_kinds else {}
        return {"num_hidden_layers": len(origins)} | kinds

    def rope_summary(self, index: int) -> list[str] | None:
        """Identifies a layer's RoPE in either spelling. It is rounded to be alike on all machines."""
        if not (rope := self.rope(index)):
            return None
        return [f"{value:.2f}" for value in (sum(map(math.log, rope.frequencies)), rope.amplitude)]

    def _refuse_unsupported(self) -> None:
        config, (activation, names, _) = self.config, self.activation
        unsupported = {
            activation: config.get(activation, names[0]) not in names,
            "layer_types": set(self.kinds) - set(self.layer_kinds) or len(self.kinds) < self.num_layers,
            "is_causal": config.get("is_causal") is False,
            "architectures": any(not name.endswith("ForCausalLM") for name in config.get("architectures") or ()),
        }
        unsupported |= {name: config.get(name) for name in (*self.refused, "quantization_config", "rope_interleaved")}
        for name, present in unsupported.items():
            if present:
                raise InputError(f"the model's {name}={config[name]!r} is not supported")
