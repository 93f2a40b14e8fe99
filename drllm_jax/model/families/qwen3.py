"""Qwen3: Qwen2 with a norm on each query and key, instead of biases."""

from typing import Any, ClassVar

from drllm_jax.model.families.qwen2 import Qwen2


class Qwen3(Qwen2):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}
    has_qk_norm = True

    def has_bias(self, projection: str) -> bool:
        return projection != "mlp" and bool(self.config.get("attention_bias"))
