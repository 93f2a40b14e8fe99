"""SmolLM2-135M-Instruct on ARC-Easy, with the choices ranked by summed log-likelihood."""

from ml_collections import ConfigDict

from drllm_jax.config import default


def get_config() -> ConfigDict:
    config = default()
    config.data.tasks = "arc_easy"
    config.prompt.grader = "likelihood"
    config.gates.epochs = 1.0
    return config
