"""What a value router is linear in: a summary's principal components, and its nearness to some training prompts.

Similar questions gain from the same edit, which a linear function sees only in part. The basis sees no outcome,
and is built from GELU units, so that any regression on it is exactly an MLP.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from drllm_jax.routing.domain import standardise
from drllm_jax.routing.routers import Affine

_RANK, _NEAR_RANK, _LANDMARKS = 256, 128, 512
# The root mean square length of the vector that enters the first GELU. There gelu(x) is near x / 2 + _CURVE x².
# A longer one would distort the distances, and a shorter one magnify rounding errors.
_LENGTH, _CURVE = 0.2, 1 / math.sqrt(2 * math.pi)
# gelu(x) - gelu(-x) = x, so a pair of units carries a linear function exactly.
_PAIR = np.array([1, -1], np.float32)


class Basis(NamedTuple):
    mean: np.ndarray  # [2 * width]
    projection: np.ndarray  # [2 * width, rank]
    near: np.ndarray  # [2 * width, units], the first hidden layer
    landmarks: Affine  # the second: a bump around each landmark
    height: float  # gives all bumps together the variance of all components
    coordinates: np.ndarray  # [questions, rank + landmarks]

    def mlp(self, weights: np.ndarray) -> tuple[Affine, Affine, Affine]:
        """The MLP from a summary to `coordinates @ weights`, for `weights` of [rank + landmarks, outputs]."""
        linear, local = np.split(weights, [self.projection.shape[1]])
        outputs, (bumps, units) = weights.shape[1], self.landmarks.weight.shape
        split = np.kron(np.eye(outputs), _PAIR)  # [outputs, 2 * outputs]
        first = np.hstack([self.near, self.projection @ (linear @ split).astype(np.float32)]).T
        second = np.zeros((bumps + 2 * outputs, units + 2 * outputs))
        second[:bumps, :units], second[bumps:, units:] = self.landmarks.weight, split.T @ split
        return (
            Affine(first, -first @ self.mean),
            Affine(second, np.pad(self.landmarks.bias, (0, 2 * outputs))),
            Affine(np.hstack([self.height * local.T, split]), np.zeros(outputs)),
        )


def build(summaries: np.ndarray) -> Basis:
    """From one layer's summaries, [questions, 2 * width]. The sizes follow from that shape alone."""
    mean, scale = standardise(summaries)
    scale = scale * summaries.shape[1] ** 0.5
    x = (summaries - mean) / scale
    axes = _principal_axes(x)
    components = x @ axes

    leading = components[:, :_NEAR_RANK]
    stretch = _LENGTH / _spread(leading)
    near = stretch * axes[:, :_NEAR_RANK]
    near = np.hstack([near, near.sum(1, keepdims=True) * _PAIR])
    count = min(_LANDMARKS, len(x) // 3)
    landmarks = _bumps(stretch * leading[np.linspace(0, len(x) - 1, count).astype(int)])
    bumps = np.asarray(jax.nn.gelu(np.asarray(jax.nn.gelu(x @ near)) @ landmarks.weight.T + landmarks.bias))
    height = 1 / _spread(bumps)
    coordinates = np.hstack([components, height * bumps])
    return Basis(mean, axes / scale[:, None], near / scale[:, None], landmarks, height, coordinates)


def _principal_axes(x: np.ndarray) -> np.ndarray:
    """Largest first. Subspace iteration: a full decomposition would take minutes a layer at the width of 8B."""
    axes = np.random.default_rng(0).standard_normal((x.shape[1], min(_RANK, *x.shape)), np.float32)
    for _ in range(2):
        axes = np.linalg.qr(x.T @ (x @ axes))[0]
    reduced = x @ axes
    return axes @ np.linalg.eigh(reduced.T @ reduced)[1][:, ::-1]


def _bumps(centres: np.ndarray) -> Affine:
    """For each centre z, about 1 - 2 |p - z|² / _LENGTH², from gelu(p) and the pair that carries the sum of p."""
    squared_length = np.append(np.ones(centres.shape[1]), -_PAIR / 2) / _CURVE
    product = np.pad(2 * centres, ((0, 0), (0, 2)))
    steepness = 2 / _LENGTH**2
    weight, bias = steepness * (2 * product - squared_length), 1 - steepness * (centres**2).sum(1)
    return Affine(weight.astype(np.float32), bias.astype(np.float32))


def _spread(x: np.ndarray) -> float:
    # The floor keeps rounding errors from being magnified where all prompts look alike.
    return max(float(x.var(0).sum()) ** 0.5, 0.1)
