"""SmolLM2-135M-Instruct on all of the generated arithmetic."""

from ml_collections import ConfigDict

from drllm_jax.config import default


def get_config() -> ConfigDict:
    config = default()
    config.data.tasks = "arithmetic"
    return config
