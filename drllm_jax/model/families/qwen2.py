"""Qwen2 and Qwen2.5: biases on q, k and v, and optionally a sliding window in the later layers."""

from typing import Any, ClassVar

from drllm_jax.model.families.llama import Llama


class Qwen2(Llama):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    layer_kinds: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    refused = ()

    def default_kind(self, index: int) -> str:
        config = self.config
        slides = config.get("use_sliding_window") and config["sliding_window"] and index >= config["max_window_layers"]
        return "sliding_attention" if slides else "full_attention"

    def has_bias(self, projection: str) -> bool:
        return projection == "qkv"

    def unrolled_config(self, origins: list[int]) -> dict[str, Any]:
        unwindowed = sum(self.kinds[index] == "full_attention" for index in origins)
        return super().unrolled_config(origins) | {"max_window_layers": unwindowed}
