"""SmolLM2-135M-Instruct on generated arithmetic, sized for a few minutes on two CPU cores."""

from ml_collections import ConfigDict

from drllm_jax.config import default


def get_config() -> ConfigDict:
    config = default()
    config.data.max_train = 1200
    config.data.max_validation = 200
    config.data.max_test = 300
    config.gates.epochs = 1.0
    # A small search, so that the paper's routers stand beside the gates.
    config.routing.methods = "gates,paper"
    config.search.screen = 32
    config.search.edits = 2
    config.train.epochs = 10
    return config
