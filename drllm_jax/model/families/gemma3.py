"""Gemma 3's text model: norms after each sublayer too, local and global layers with a RoPE each, and GeGLU."""

import functools
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx

from drllm_jax.model.attention import Context
from drllm_jax.model.families.llama import Llama
from drllm_jax.model.layers import Layer, RMSNorm, States
from drllm_jax.model.weights import Weights


class NormedAttention(nnx.Module):
    shares_prefixes = True

    def __init__(self, inner: Any, norm: RMSNorm):
        self.inner, self.norm = inner, norm

    def __call__(self, x: States, context: Context) -> tuple[States, Any]:
        y, memory = self.inner(x, context)
        return self.norm(y), memory


class Gemma3(Llama):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1000000.0,
        "rope_local_base_freq": 10000.0,
    }
    activation = ("hidden_activation", ("gelu_pytorch_tanh",), functools.partial(jax.nn.gelu, approximate=True))
    layer_kinds = ("full_attention", "sliding_attention")
    refused = ("final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    has_qk_norm = True
    norm_offset = 1.0

    def default_kind(self, index: int) -> str:
        return "sliding_attention" if (index + 1) % self.config["sliding_window_pattern"] else "full_attention"

    def rope_settings(self, index: int) -> dict[str, Any]:
        config, is_global = self.config, self.kinds[index] == "full_attention"
        base = {"rope_theta": config["rope_theta" if is_global else "rope_local_base_freq"]}
        own = (config.get("rope_parameters") or {}).get(self.kinds[index]) or {}
        return base | own | ((is_global and config.get("rope_scaling")) or {})

    def has_bias(self, projection: str) -> bool:
        return projection != "mlp" and super().has_bias(projection)

    @property
    def attention_scale(self) -> float:
        return self.config["query_pre_attn_scalar"] ** -0.5

    @property
    def embedding_scale(self) -> float:
        return self.width**0.5

    def layer(self, weights: Weights, index: int) -> Layer:
        norm = functools.partial(self.norm, weights)
        attention = NormedAttention(self.attention(weights, index), norm("post_attention_layernorm"))
        mlp = nnx.Sequential(self.mlp(weights, index), norm("post_feedforward_layernorm"))
        return Layer(norm("input_layernorm"), attention, norm("pre_feedforward_layernorm"), mlp, weights.mesh)

    def outlets(self, index: int) -> tuple[str, str]:
        return "post_attention_layernorm", "post_feedforward_layernorm"

    def fold(self, tensor: np.ndarray, gate: np.ndarray) -> np.ndarray:
        return (tensor + self.norm_offset) * gate - self.norm_offset
