"""Value routers: ridge regressions that estimate what an edit gains, from every rollout, failures included.

Edits do not add up, so a prompt gets one. Routers run in layer order, which makes this a stopping problem:
an edit must beat not only the dense route, but also whatever the later routers would do instead. Hence they
are fitted from the last layer to the first.
"""

import collections
import functools
from typing import NamedTuple

import jax
import numpy as np

from drllm_jax import routes
from drllm_jax.methods import basis
from drllm_jax.methods.features import Features
from drllm_jax.routing.routers import FORBIDDEN, Routers
from drllm_jax.search.labels import Findings

_RIDGES = np.geomspace(0.3, 3000, 9, dtype=np.float32)
# The gain, in `Rollout.soft_reward`, that an edit must promise. It keeps routers from acting on noise.
THRESHOLD = 0.01


class Ridge:
    """Regressions on one set of rows. Each takes the strength with the least leave-one-out error."""

    def __init__(self, x: np.ndarray):
        self._centre = x.mean(0)
        x = x - self._centre
        variances, self._axes = np.linalg.eigh(x.T @ x)
        self._x = x @ self._axes
        self._shrink = 1 / (variances[:, None] + _RIDGES)
        self._leverage = np.minimum(self._x**2 @ self._shrink + 1 / len(x), 1 - 1e-6)

    def fit(self, y: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """The weights, the intercept, and each row's prediction from the other rows."""
        y = y.astype(self._x.dtype)
        weights = (self._x.T @ (y - y.mean()))[:, None] * self._shrink
        errors = (y[:, None] - y.mean() - self._x @ weights) / (1 - self._leverage)
        best = np.argmin(np.mean(errors**2, axis=0))
        chosen = self._axes @ weights[:, best]
        return chosen, float(y.mean() - self._centre @ chosen), y - errors[:, best]


class Head(NamedTuple):
    """An edit's advantage over executing, as a linear function of its layer's coordinates."""

    layer: int
    action: int
    weights: np.ndarray
    intercept: float


class ValueModel:
    def __init__(self, findings: Findings, summaries: Features | np.ndarray):
        """`summaries` is [questions, layers, 2 * width], along the dense route."""
        self._layers, self._gains = len(findings.searched_routes[0]), findings.gains
        self._edits: dict[int, dict[int, int]] = {}  # layer, count: column
        for column in findings.well_tried:
            if len(layers := routes.edits(findings.searched_routes[column])) == 1:
                self._edits.setdefault(layers[0], {})[findings.searched_routes[column][layers[0]]] = column
        self._basis = functools.cache(lambda layer: basis.build(summaries[:, layer]))
        self._ridge = functools.lru_cache(maxsize=2)(self._make_ridge)

    def fit(self, rows: np.ndarray) -> Routers:
        """From the outcomes of the questions that `rows` marks."""
        layers = self._layers
        # Every layer's basis has one shape, so any of them gives the MLP's.
        sample = self._basis(min(self._edits, default=0))
        nothing = np.zeros((sample.coordinates.shape[1], 3))
        mlp = jax.tree.map(lambda part: np.zeros((layers, *part.shape), np.float32), sample.mlp(nothing))
        bias = np.tile(np.array([FORBIDDEN, 0, FORBIDDEN], np.float32), (layers, 1))
        outputs: dict[int, np.ndarray] = collections.defaultdict(nothing.copy)
        for layer, count, weights, intercept in self._heads(rows):
            outputs[layer][:, count], bias[layer, count] = weights, intercept
        for layer, weights in outputs.items():
            for stack, part in zip(jax.tree.leaves(mlp), jax.tree.leaves(self._basis(layer).mlp(weights)), strict=True):
                stack[layer] = part
        return Routers(mlp, bias, max_edits=1, pooling="summary", windows=1)

    def _heads(self, rows: np.ndarray) -> list[Head]:
        heads = []
        later = np.zeros(len(rows))  # what the routers fitted so far gain on each question
        for layer in sorted(self._edits, reverse=True):
            best, taken = np.zeros(len(rows)), np.zeros(len(rows))
            for count, column in self._edits[layer].items():
                seen = rows & np.isfinite(self._gains[:, column])
                if seen.sum() < 2:
                    continue
                actual = self._gains[:, column] - THRESHOLD - later
                weights, intercept, left_out = self._ridge(layer, seen.tobytes()).fit(actual[seen])
                predicted = self._basis(layer).coordinates @ weights + intercept
                # Decisions that had seen their own outcome would overrate the later layers.
                predicted[seen] = left_out
                taken = np.where(predicted > best, np.where(seen, actual, predicted), taken)
                best = np.maximum(best, predicted)
                heads.append(Head(layer, count, weights, intercept))
            later += taken
        return heads

    def _make_ridge(self, layer: int, rows: bytes) -> Ridge:
        return Ridge(self._basis(layer).coordinates[np.frombuffer(rows, bool)])
