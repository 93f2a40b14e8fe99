"""Value routers: ridge regressions that estimate what an edit gains, from every rollout, failures included.

Edits do not add up, so a prompt gets one. Routers run in layer order, which makes this a stopping problem:
an edit must beat not only the dense route, but also whatever the later routers would do instead. Hence they
are fitted from the last layer to the first.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from drllm_jax import routes
from drllm_jax.model.router import FORBIDDEN, Policy
from drllm_jax.routes import EXECUTE, SKIP, Route
from drllm_jax.search.labels import Findings
from drllm_jax.train import basis

# Part of the name of all stored work that depends on how these routers are fitted.
VERSION = 2
_RIDGES = np.geomspace(0.3, 3000, 9, dtype=np.float32)
# The gain, in `Rollout.worth`, that an edit must promise. It keeps routers from acting on noise.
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
    def __init__(self, findings: Findings, summaries: np.ndarray):
        """`summaries` is [layers, questions, 2 * width], along the dense route."""
        self._findings, self._summaries, self._gains = findings, summaries, findings.gains
        self._edits: dict[int, dict[int, int]] = {}  # layer, count: column
        for column in findings.well_tried:
            if len(layers := routes.edits(findings.menu[column])) == 1:
                self._edits.setdefault(layers[0], {})[findings.menu[column][layers[0]]] = column
        self._basis = functools.cache(lambda layer: basis.build(np.asarray(summaries[layer])))
        self._ridge = functools.lru_cache(maxsize=sum(map(len, self._edits.values())))(self._make_ridge)

    def policy(self, *, price: float = 0.0, forced: Sequence[int] = ()) -> Policy:
        """`price` is the worth of saving a layer. The `forced` layers are skipped on top of the one edit."""
        layers = len(self._summaries)
        # Every layer's basis has one shape, so any of them gives the MLP's.
        sample = self._basis(min(self._edits, default=0))
        nothing = np.zeros((sample.coordinates.shape[1], 3))
        mlp = jax.tree.map(lambda part: np.zeros((layers, *part.shape), np.float32), sample.mlp(nothing))
        bias = np.tile(np.array([FORBIDDEN, 0, FORBIDDEN], np.float32), (layers, 1))
        outputs: dict[int, np.ndarray] = collections.defaultdict(nothing.copy)
        for layer, count, weights, intercept in self._fit(np.ones(len(self._gains), bool), price, forced):
            outputs[layer][:, count], bias[layer, count] = weights, intercept
        for layer, weights in outputs.items():
            for stack, part in zip(jax.tree.leaves(mlp), jax.tree.leaves(self._basis(layer).mlp(weights)), strict=True):
                stack[layer] = part
        bias[list(forced)] = np.where(np.arange(3) == SKIP, 0, FORBIDDEN)
        return Policy(mlp, bias, max_edits=1 + len(forced), pooling="summary", windows=1)

    def out_of_fold_routes(self, folds: np.ndarray) -> list[Route]:
        """Each question's route, from routers that were fitted and tuned without its fold."""
        chosen = [self._findings.menu[0]] * len(folds)
        for fold in np.unique(folds):
            held_out = np.flatnonzero(folds == fold)
            best, current = np.zeros(len(held_out)), None
            # Heads come last layer first, so an earlier edit overwrites a later one.
            for layer, count, weights, intercept in self._fit(folds != fold, 0.0, ()):
                best, current = best * (layer == current), layer
                advantage = self._basis(layer).coordinates[held_out] @ weights + intercept
                for row in held_out[advantage > best]:
                    chosen[row] = self._findings.menu[self._edits[layer][count]]
                best = np.maximum(best, advantage)
        return chosen

    def _fit(self, rows: np.ndarray, price: float, forced: Sequence[int]) -> list[Head]:
        heads = []
        later = np.zeros(len(rows))  # what the routers fitted so far gain on each question
        for layer in sorted(self._edits.keys() - set(forced), reverse=True):
            best, taken = np.zeros(len(rows)), np.zeros(len(rows))
            for count, column in self._edits[layer].items():
                seen = rows & np.isfinite(self._gains[:, column])
                if seen.sum() < 2:
                    continue
                actual = self._gains[:, column] + price * (EXECUTE - count) - THRESHOLD - later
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
