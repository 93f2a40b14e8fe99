"""The paper's recipe, tasks and sizes. `paper.py:NAME` picks one of its six models."""

from ml_collections import ConfigDict

from drllm_jax.config import default
from drllm_jax.errors import InputError

MODELS = {
    "llama-3.2-3b-instruct": "meta-llama/Llama-3.2-3B-Instruct",
    "llama-3.2-3b": "meta-llama/Llama-3.2-3B",
    "llama-3.1-8b-instruct": "meta-llama/Llama-3.1-8B-Instruct",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B",
    "qwen2.5-3b-instruct": "Qwen/Qwen2.5-3B-Instruct",
    "qwen2.5-7b-instruct": "Qwen/Qwen2.5-7B-Instruct",
}
LABELS = {"arc_easy": 400, "arc_challenge": 600, **{f"dart_{level}": 200 * level for level in range(1, 6)}}


def get_config(name: str = "llama-3.2-3b-instruct") -> ConfigDict:
    if name.lower() not in MODELS:
        raise InputError(f"the paper's models are {', '.join(MODELS)}, not {name!r}")
    config = default()
    config.model.name = MODELS[name.lower()]
    config.data.tasks = ",".join(LABELS)
    config.prompt.grader = "letter"
    config.search.method = "mcts"
    config.search.chunk_size = 128
    config.train.max_labels.update(LABELS)
    config.routing.methods = "paper,value,fixed"
    config.routing.ship = "paper"
    return config
