"""SmolLM2-135M-Instruct on generated arithmetic, sized for a few minutes on two CPU cores."""

from ml_collections import ConfigDict

from drllm_jax.config import default


def get_config() -> ConfigDict:
    config = default()
    config.data.max_train = 1200
    config.data.max_validation = 200
    config.data.max_test = 300
    config.search.screen = 64
    config.search.edits = 8
    config.eval.budgets = (0.97,)
    config.eval.budget_questions = 100
    return config
