"""Depth by difficulty: each prompt gets the depth, among those that gates were trained for, that pays best."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from drllm_jax.methods import profiles
from drllm_jax.methods.value import Ridge
from drllm_jax.routing.gates import Gates
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.statistics import spread
from drllm_jax.store import hosts, trials
from drllm_jax.store.chunks import Store
from drllm_jax.tasks.prompts import Question

# Training questions of each template that run at every depth, and those that set the price of a layer.
_TRIED, _PRICED = 512, 4096
# In layers. Unseen prompts come out a little deeper or shallower, and some fall back.
_MARGIN = 0.4


def fit(store: Store, train: Sequence[Question], rungs: Sequence[Gates], mean_layers: float) -> Policy:
    """Joins the `rungs` into one policy that runs under `mean_layers` on average for each template."""
    depths = np.array([rung.routes[0].sum() for rung in rungs])

    def preferences(index: int, questions: Sequence[Question]) -> np.ndarray:
        tried, plans = spread(questions, _TRIED), {str(row): Plan.of(rung, index) for row, rung in enumerate(rungs)}
        found = trials.run(store, tried, plans, title="try each depth", outputs=tried[0].style.kind == "labels")
        rewards = np.array([[rollout.soft_reward for rollout in found[name]] for name in plans])

        def regress() -> list[list[float]]:
            engine = store.replicas.engines[0]
            x, priced = (profiles.mean_embeddings(engine, part) for part in (tried, spread(questions, _PRICED)))
            scale = rungs[0].domain.scale[index] * np.sqrt(x.shape[1])
            return _priced(_regressions(x, scale, rewards), priced, depths, mean_layers - _MARGIN).tolist()

        return np.array(hosts.agree(regress), np.float32)

    preference = np.stack([preferences(*pair) for pair in enumerate(profiles.by_template(train))])
    scales, routes = (np.stack(parts, axis=1) for parts in zip(*((r.scales, r.routes) for r in rungs), strict=True))
    scales, routes = np.concatenate(scales), np.concatenate(routes)
    return Policy(gates=dataclasses.replace(rungs[0], scales=scales, routes=routes, preference=preference))


def _regressions(x: np.ndarray, scale: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """[depths, width + 1]: each depth's lead over the others, as an affine function of the mean embedding."""
    ridge = Ridge(x / scale)
    fits = [ridge.fit(own - rewards.mean(0)) for own in rewards]
    return np.array([[*(weights / scale), intercept] for weights, intercept, _ in fits])


def _priced(affine: np.ndarray, x: np.ndarray, depths: np.ndarray, mean_layers: float) -> np.ndarray:
    """Less the lowest price for a layer at which the prompts `x` run `mean_layers` on average."""
    predicted, low, high = x @ affine[:, :-1].T + affine[:, -1], 0.0, 4.0
    for _ in range(24):
        price = (low + high) / 2
        is_within = depths[np.argmax(predicted - price * depths, axis=1)].mean() <= mean_layers
        low, high = (low, price) if is_within else (price, high)
    return np.column_stack([affine[:, :-1], affine[:, -1] - high * depths])
