"""The time, memory and disk that a run will take, from the model's shapes and the size of its questions."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from drllm_jax import config as configuration
from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods.trainer import Recipe
from drllm_jax.model import backend, convert, memory, sharding
from drllm_jax.search.sweep import Screening
from drllm_jax.statistics import spread
from drllm_jax.tasks import registry
from drllm_jax.tasks.prompts import Question, shared_opening

_PASSES_A_STEP = 2.5  # forward passes' worth, since only activations need gradients
_REPEATED_WORK = 0.5  # of a search rollout: the rest is shared with its neighbours
_EFFICIENCY = 0.5  # of a whole pass, beside one large product
_ROLLOUT_BYTES = 200


class Workload(NamedTuple):
    """The number of questions, and one question's mean tokens."""

    train: int
    validation: int
    test: int
    prompt: float  # without the opening that all share
    taught: float  # the reply that is trained on
    tried: float  # what is scored or decoded to grade it

    @classmethod
    def of(cls, sample: Sequence[Question], train: int, validation: int, test: int) -> "Workload":
        sample = spread(sample, 256)
        shared = len(shared_opening(question.prompt[:-1] for question in sample))
        tokens = [(len(question.prompt) - shared, *_reply_tokens(question)) for question in sample]
        return cls(train, validation, test, *np.mean(tokens, axis=0).tolist())


def _reply_tokens(question: Question) -> tuple[float, float]:
    lengths = list(map(len, question.continuations))
    if question.style.kind == "choices":
        return sum(lengths), sum(lengths)
    taught = len(question.target) or question.style.max_new_tokens
    if question.style.kind == "labels":  # gates rule out most labels by their first token, and dense rules out few
        return taught, max(sum(lengths) / 2, taught)
    return taught, taught if question.style.kind == "text" else min(2 * taught, question.style.max_new_tokens)


class Forecast:
    def __init__(self, config: ConfigDict, replicas: Replicas, workload: Workload):
        self._config, self._replicas, self._load = config, replicas, workload
        mesh = sharding.replica_meshes(jax.process_count(), 1)[0]
        self._model = convert.abstract(replicas.spec, replicas.dtype, mesh)
        self._layers = replicas.spec.num_layers
        self._methods = configuration.methods(config)

    def memory(self) -> str:
        layout, gib = self._replicas.layout, 2**30
        working = backend.working_bytes(layout.weight_bytes)
        cached = working * layout.model // max(sum(one.cache for one in memory.Footprint.by_layer(self._model)), 1)
        return (
            f"{layout.weight_bytes / gib:.2f} GiB of weights and up to {working / gib:.2f} GiB for states and caches "
            f"({cached} cached tokens), of {layout.device_bytes / gib:.1f} GiB on each device"
        )

    def work(self) -> list[tuple[str, float]]:
        """Each part of the run, with its floating-point operations."""
        config, load, parts = self._config, self._load, []
        rollout, depths = self._operations(load.tried), configuration.depths(config, self._layers)
        recipe, rivals = Recipe(**config.gates.to_dict()), configuration.baselines(config)
        steps, dropped = recipe.steps(load.train), self._layers - depths[-1]
        step = _PASSES_A_STEP * recipe.batch_size * self._operations(load.taught)
        if configuration.needs_search(config):
            rollouts = self._search_rollouts()
            parts.append((f"at most {rollouts} search rollouts", _REPEATED_WORK * rollouts * rollout))
        if "gates" in self._methods:
            repairs = dropped * recipe.repair_steps
            more = f", and {repairs} more to drop {dropped} layers" if dropped else ""
            parts.append((f"{steps} gate steps of {recipe.batch_size} questions{more}", (steps + repairs) * step))
        if rivals:
            cut = self._layers - configuration.depth_within(config.routing.budget or 1, self._layers)
            total = sum(steps + (name != "lora") * cut * recipe.repair_steps for name in rivals)
            parts.append((f"{total} steps for the baselines", total * step))
        candidates = len(self._methods) + len(depths) - 1
        curve = 3 * (len(depths) - 1) * min(config.eval.budget_questions, load.test)
        rollouts = load.validation * (1 + candidates) + load.test * (3 + len(self._methods) + len(rivals)) + curve
        return [*parts, (f"about {rollouts} rollouts to select and to test", rollouts * rollout)]

    def disk(self) -> dict[str, int]:
        """Bytes in the workdir. Features are float32, for each layer of each question."""
        config, load, spec = self._config, self._load, self._replicas.spec
        state, sizes = 4 * spec.width, {}
        if configuration.needs_search(config):
            sizes["features"] = load.train * self._layers * 2 * state
            sizes["rollouts"] = self._search_rollouts() * _ROLLOUT_BYTES
        if "paper" in self._methods:
            most = sum(config.train.max_labels[task] for task in registry.names(config.data.tasks))
            layers = 1 if config.train.embeddings_only else self._layers
            sizes["features"] += min(load.train, most or load.train) * layers * config.train.windows * state
        if config.export.format != "routers":
            sizes["export"] = (2 if memory.is_narrow(spec) else 4) * sum(
                leaf.size for leaf in jax.tree.leaves(self._model)
            )
        policies = 2 * len(configuration.depths(config, self._layers)) * self._layers * 2 * state
        return sizes | {"results": policies + 20 * _ROLLOUT_BYTES * (load.validation + load.test)}

    def operations_a_second(self) -> float:
        """What all devices are expected to reach, from timing one product on one of them."""
        replicas, width = self._replicas, min(self._replicas.spec.width, 2048)
        x, weight = np.ones((backend.current().tile, width), np.float32), np.ones((4 * width, width), replicas.dtype)
        product, operands = jax.jit(backend.linear, static_argnums=2), jax.device_put((x, weight))
        seconds = []
        for _ in range(4):  # the first one compiles
            began = time.perf_counter()
            product(*operands, replicas.dtype).block_until_ready()
            seconds.append(time.perf_counter() - began)
        # A CPU's devices share its cores.
        devices = jax.process_count() if backend.current().is_cpu else replicas.layout.data * replicas.layout.model
        return _EFFICIENCY * devices * 2 * len(x) * weight.size / min(seconds)

    def _operations(self, reply: float) -> float:
        """Of one forward pass over a prompt and `reply` tokens."""
        spec, layers = self._replicas.spec, memory.active_parameters(self._model.layers)
        return 2 * (layers * (self._load.prompt + reply) + spec.vocab * spec.width * reply)

    def _search_rollouts(self) -> int:
        search, layers, questions = self._config.search, self._layers, self._load.train
        if search.method != "focused":
            return questions * (1 + (search.simulations if search.method == "mcts" else 2 * layers))
        total, start, alive = 0, 0, 2 * layers
        for end, keep in [*Screening(layers, questions=search.screen, survivors=search.edits).rounds, (questions, 0)]:
            total += max(min(end, questions) - start, 0) * (1 + alive)
            start, alive = end, keep + (1 if end == search.screen else 3)  # with the routes of two edits
        return total
