"""Mistral: one sliding window for all layers, and no biases."""

from typing import Any, ClassVar

from drllm_jax.model.families.llama import Llama


class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    refused = ("layer_types",)  # with it, transformers loads another architecture

    def window(self, index: int) -> int:
        return self.config["sliding_window"] or 0

    def has_bias(self, projection: str) -> bool:
        return False
