"""What a Hugging Face `config.json` says about the computation."""

import dataclasses
import math
from typing import Any, Self

from drllm_jax.errors import InputError
from drllm_jax.model.rope import Rope

# Per family, transformers' defaults where the families differ, and what the architecture fixes.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"defaults": {"max_position_embeddings": 2048}, "fixed": {}},
    "qwen2": {
        "defaults": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
        "fixed": {"qkv_bias": True, "output_bias": False, "mlp_bias": False},
    },
    "qwen3": {
        "defaults": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
        "fixed": {"qk_norm": True, "mlp_bias": False},
    },
}


@dataclasses.dataclass(frozen=True)
class Spec:
    family: str
    num_layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    context: int
    norm_eps: float
    rope: Rope
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        family = config.get("model_type")
        if family not in FAMILIES:
            raise InputError(f"model_type {family!r} is not supported; use one of {', '.join(FAMILIES)}")
        config = FAMILIES[family]["defaults"] | config
        try:
            _refuse_unsupported(config)
            heads, context = config["num_attention_heads"], config["max_position_embeddings"]
            head_dim = config.get("head_dim") or config["hidden_size"] // heads
            spec = cls(
                family=family,
                num_layers=config["num_hidden_layers"],
                width=config["hidden_size"],
                mlp_width=config["intermediate_size"],
                heads=heads,
                kv_heads=config.get("num_key_value_heads") or heads,
                head_dim=head_dim,
                vocab=config["vocab_size"],
                context=context,
                norm_eps=config.get("rms_norm_eps", 1e-6),
                rope=Rope.from_config(config, head_dim, context),
                tied=config.get("tie_word_embeddings", False),
                qkv_bias=config.get("attention_bias", False),
                output_bias=config.get("attention_bias", False),
                mlp_bias=config.get("mlp_bias", False),
            )
        except KeyError as error:
            raise InputError(f"the model's config.json lacks {error}") from None
        return dataclasses.replace(spec, **FAMILIES[family]["fixed"])

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight of one block. Matrices are [out, in], as Hugging Face stores them."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = {
            "q": ((q, self.width), self.qkv_bias),
            "k": ((kv, self.width), self.qkv_bias),
            "v": ((kv, self.width), self.qkv_bias),
            "o": ((self.width, q), self.output_bias),
            "gate": ((self.mlp_width, self.width), self.mlp_bias),
            "up": ((self.mlp_width, self.width), self.mlp_bias),
            "down": ((self.width, self.mlp_width), self.mlp_bias),
        }
        shapes: dict[str, tuple[int, ...]] = {name: shape for name, (shape, _) in matrices.items()}
        shapes |= {f"{name}_bias": shape[:1] for name, (shape, biased) in matrices.items() if biased}
        shapes |= {"attention_norm": (self.width,), "mlp_norm": (self.width,)}
        return shapes | ({"q_norm": (self.head_dim,), "k_norm": (self.head_dim,)} if self.qk_norm else {})

    def outer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight outside the blocks."""
        table = (self.vocab, self.width)
        return {"embedding": table, "norm": (self.width,), **({} if self.tied else {"head": table})}

    @property
    def layer_parameters(self) -> int:
        return sum(map(math.prod, self.layer_shapes().values()))


def _refuse_unsupported(config: dict[str, Any]) -> None:
    layers = config["num_hidden_layers"]
    unsupported = {
        "hidden_act": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "quantization_config": config.get("quantization_config"),
        "use_sliding_window": config.get("use_sliding_window")
        and config.get("sliding_window", 4096)
        and config.get("max_window_layers", 28) < layers,
        "layer_types": set(config.get("layer_types") or ()) - {"full_attention"},
        # Llama's layers ignore it, but transformers' cache does not.
        "sliding_window": config["model_type"] == "llama" and config.get("sliding_window"),
        "rope_interleaved": config.get("rope_interleaved"),
        "is_causal": config.get("is_causal") is False,
        "architectures": any(not name.endswith("ForCausalLM") for name in config.get("architectures") or ()),
    }
    for name, present in unsupported.items():
        if present:
            raise InputError(f"the model's {name}={config[name]!r} is not supported")
