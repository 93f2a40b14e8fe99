"""What a run would need, from the model's `config.json` alone."""

import jax
from ml_collections import ConfigDict

from drllm_jax import config as configuration
from drllm_jax.model import backend, memory
from drllm_jax.run import open_model, say
from drllm_jax.search.sweep import Screening
from drllm_jax.tasks import registry
from drllm_jax.tasks.task import SPLITS


def report(config: ConfigDict) -> None:
    configuration.validate(config)
    replicas = open_model(config)
    spec, layout, gib = replicas.spec, replicas.layout, 2**30
    per_token = memory.cache_bytes(spec, replicas.dtype, layout.model)
    working = max(backend.working_bytes(layout.weight_bytes), 0)
    say(
        f"Model: {config.model.name}, {spec.num_layers} layers, {replicas.dtype.name}\n"
        f"Mesh: {layout.data}x{layout.model}; "
        f"this run sees {jax.device_count()} x {jax.local_devices()[0].device_kind}\n"
        f"Memory per device: {layout.weight_bytes / gib:.2f} GiB of weights and {working / gib:.2f} GiB for states "
        f"and caches ({working // per_token} cached tokens), of {layout.device_bytes / gib:.1f} GiB"
    )
    names = registry.names(config.data.tasks)
    if registry.needs_hub(config.data):  # counting would download the data
        train = config.data.max_train * len(names) or 1000
        say(f"Questions: on the hub, and not counted. The work below is for {train} training questions.")
    else:
        tasks = registry.load(config.data, config.prompt, has_chat_template=False)
        train, validation, test = (sum(len(task.splits[split]) for task in tasks) for split in SPLITS)
        say(f"Questions: {train} train, {validation} validation, {test} test")
    rollouts = _rollouts(config, spec.num_layers, train)
    operations = 2 * spec.layer_parameters * spec.num_layers * rollouts
    say(
        f"Work: at most {rollouts} search rollouts, which is {operations / 1e12:.1f} TFLOP for each token of their "
        "length before sharing; then up to 4 rollouts for each validation question and 8 for each test question, "
        "and the budget sweep"
    )
    layout.require_fit()


def _rollouts(config: ConfigDict, layers: int, questions: int) -> int:
    search = config.search
    if search.method != "focused":
        return questions * (1 + (search.simulations if search.method == "mcts" else 2 * layers))
    total, start, alive = 0, 0, 2 * layers
    for end, keep in [
        *Screening(layers, questions=search.screen, survivors=search.edits).rounds,
        (questions, 0),
    ]:
        total += max(min(end, questions) - start, 0) * (1 + alive)
        start, alive = end, keep + (1 if end == search.screen else 3)  # with the routes of two edits
    return total
