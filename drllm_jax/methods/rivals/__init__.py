"""Other ways to adapt or shorten a model, trained by the same loop on the same questions as gates."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from drllm_jax import routes
from drllm_jax.config import depth_within
from drllm_jax.engine.core import Engine
from drllm_jax.methods import backprop, batches, lessons, trainer
from drllm_jax.methods.backprop import Adapter, Params
from drllm_jax.methods.rivals.flexidepth import FlexiDepth
from drllm_jax.methods.rivals.lora import LoRA
from drllm_jax.methods.rivals.mindskip import MindSkip
from drllm_jax.methods.trainer import Recipe, Trained, Trainer
from drllm_jax.model.attention import Context
from drllm_jax.model.layers import Layer, States
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan
from drllm_jax.storage import digest
from drllm_jax.store.checkpoints import Progress
from drllm_jax.store.chunks import Store
from drllm_jax.store.keys import code_digest
from drllm_jax.store.trials import Adapted
from drllm_jax.tasks.prompts import Question


class Rival(NamedTuple):
    method: Adapted
    compute_share: float  # of the dense layers' arithmetic, on the tuning questions
    trained: int
    seconds: float


class AdaptedLayer(nnx.Module):
    """Stands in for a layer in the engine and in the plain forward pass."""

    def __init__(self, layer: Layer, adapter: Adapter, own: Params):
        self.layer, self.adapter, self.own, self.mesh = layer, adapter, nnx.data(own), layer.mesh

    def __call__(self, x: States, context: Context, gates: Any) -> tuple[States, Any]:
        return self.adapter(self.layer, self.own, x, context)[:2]


def fit(
    store: Store,
    name: str,
    train: Sequence[Question],
    tuning: Sequence[Question],
    *,
    share: float,
    pruned: Route,
    settings: dict[str, Any],
    seed: int,
) -> Rival:
    """Each gets as many steps as gates have had on their way to `share`. `pruned` is ShortGPT's route."""
    recipe, layers = Recipe(**settings), store.replicas.engines[0].model.layers
    adapter: Any = {"mindskip": MindSkip(share), "flexidepth": FlexiDepth(share)}.get(name, LoRA())
    route = pruned if name == "shortgpt_lora" else routes.dense(len(layers))
    taught = lessons.of(store, train, recipe.most_replies)
    checked = lessons.of(store, tuning, len(tuning)) or taught[: recipe.batch_size]
    dropped = 0 if name == "lora" else len(layers) - depth_within(share, len(layers))
    steps, rng = recipe.steps(len(taught)) + dropped * recipe.repair_steps, np.random.default_rng(seed)
    params: list[Params] = [
        adapter.initial(layer, index, len(layers), rng) if route[index] else {} for index, layer in enumerate(layers)
    ]
    code = code_digest(*(sys.modules[one] for one in (__name__, adapter.__module__)), trainer, backprop, batches)
    key = "baseline-" + digest(repr(adapter), route, taught, checked, steps, recipe.batch_size, seed, code, store.key)

    loop = Trainer(store.replicas, adapter, params, {part: adapter.rate for own in params for part in own})
    # The result is kept as a last checkpoint, which is dropped and trained again if it is damaged.
    result, progress = Progress(store.folder / "fitted", key), store.progress("baseline", key)
    if (saved := result.load()) is None:
        trained = Trained(params, route, [], 0.0)
        if taught:
            size = recipe.batch_size
            trained = loop.fit(
                taught, checked, route, steps=steps, batch_size=size, seed=seed, progress=progress, title=name
            )
        work = float(loop.measure(trained.params, route, checked)[1].sum()) if checked else sum(route)
        saved = {"params": trainer.flatten(trained.params)}, {"seconds": trained.seconds, "work": work / len(route)}
        result.save(*saved)
        progress.remove()
    flat, notes = saved[0]["params"], saved[1]

    @functools.cache
    def adapt(engine: Engine) -> Engine:
        pairs = zip(engine.model.layers, engine.put(loop.unflatten(flat)), strict=True)
        adapted = [AdaptedLayer(layer, adapter, own) if own else layer for layer, own in pairs]
        return engine.with_layers(adapted, shares_prefixes=adapter.shares_prefixes)

    return Rival(Adapted(key, Plan(route), adapt), notes["work"], len(flat), notes["seconds"])
