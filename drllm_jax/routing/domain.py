"""The fallback's test: whether a prompt's features lie far outside those of the training prompts."""

from typing import Any, NamedTuple

import numpy as np

_QUANTILE, _SLACK = 0.995, 1.25


class Domain(NamedTuple):
    """The first axis lists several domains: one for each layer, or for each template."""

    mean: Any  # [domains, features]
    scale: Any  # [domains, features]
    limit: Any  # [domains, 1]

    def distance(self, features: Any) -> Any:
        """The mean squared standardised feature, for JAX or NumPy arrays that broadcast against `mean`."""
        return (((features - self.mean) / self.scale) ** 2).mean(-1)

    @classmethod
    def stack(cls, domains: list["Domain"]) -> "Domain":
        return cls(*(np.array(part, np.float32) for part in zip(*domains, strict=True)))


def standardise(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and scale by column."""
    return x.mean(0), x.std(0) + _floor(x)


def measure(x: np.ndarray) -> Domain:
    """One domain, from its training prompts' features, [prompts, features]. Their order does not matter."""
    x = np.asarray(x, np.float64)
    count, (mean, scale) = len(x), standardise(x)
    if count < 3:
        return Domain(mean, scale, [np.inf])
    # Each prompt is judged by the mean and scale of the others, as unseen prompts will be.
    squares = (x - mean) ** 2 * (count / (count - 1))
    spread = np.sqrt(np.maximum(count * x.var(0) - squares, 0) / (count - 1)) + _floor(x)
    distances = np.mean(squares * (count / (count - 1)) / spread**2, axis=1)
    # With few prompts, the farthest of them says little about how far the next may lie.
    return Domain(mean, scale, [max(_SLACK * (1 + 4 / count) * np.quantile(distances, _QUANTILE), 1.0)])


def _floor(x: np.ndarray) -> float:
    """For constant features, such as a template's last token at the embeddings."""
    return float(0.05 * x.std(0).mean() + 1e-3 * np.abs(x).mean() + 1e-12)
