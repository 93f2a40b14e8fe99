"""SmolLM3: every fourth layer has no RoPE, and those layers may have a sliding window."""

from typing import Any, ClassVar

from drllm_jax.model.families.llama import Llama
from drllm_jax.model.rope import Rope


class SmolLM3(Llama):
    model_type = "smollm3"
    architecture = "SmolLM3ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2000000.0,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "sliding_window": None,
    }
    layer_kinds = ("full_attention", "sliding_attention")
    refused = ()

    def has_rope(self, index: int) -> bool:
        listed = self.config.get("no_rope_layers")  # despite its name, 1 means RoPE
        return bool(listed[index] if listed else (index + 1) % self.config["no_rope_layer_interval"])

    def default_kind(self, index: int) -> str:
        slides = self.config.get("use_sliding_window") and self.config["sliding_window"] and not self.has_rope(index)
        return "sliding_attention" if slides else "full_attention"

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.has_rope(index) else None

    def unrolled_config(self, origins: list[int]) -> dict[str, Any]:
        return super().unrolled_config(origins) | {"no_rope_layers": [int(self.has_rope(index)) for index in origins]}
