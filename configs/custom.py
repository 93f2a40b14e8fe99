"""Your own questions: --config.data.train=FILE, and optionally --config.data.test=FILE."""

from ml_collections import ConfigDict

from drllm_jax.config import default


def get_config() -> ConfigDict:
    config = default()
    config.data.tasks = "custom"
    return config
