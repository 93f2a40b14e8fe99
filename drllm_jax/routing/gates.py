"""Gates scale what each attention and each MLP adds to the residual stream, channel by channel."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from drllm_jax.routing.domain import Domain
from drllm_jax.routing.pooling import Pooled

BASE = -1  # the profile of a prompt that falls back


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Gates:
    """A profile is a route with its gates. Each template has one, or one for each of several depths.

    Gates act from the first layer on, so a prompt's profile is settled at the embeddings. Every array is
    float32, so that `jax.grad` accepts a model that holds them.
    """

    scales: Any  # [profiles, layers, 2, width]
    routes: Any  # [profiles, layers]
    endings: Any  # [templates, ENDING]: the template's last tokens, last first; -1 matches any
    domain: Domain  # of each template's mean embeddings
    # [templates, depths, width + 1]: each depth's merit, as an affine function of the mean embedding
    preference: Any = None
    # Without it, a prompt that fits no template gets the nearest.
    fallback: bool = dataclasses.field(default=True, metadata={"static": True})

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)

    def profile(self, embedded: Pooled) -> Int[Array, " rows"]:
        """That of the nearest template which the prompt ends in and is within the limit of."""
        ends_alike = jnp.all((self.endings < 0) | (self.endings == embedded.ending[:, None]), axis=-1)
        distance = self.domain.distance(embedded.mean[:, None])
        fits = ends_alike & (distance <= self.domain.limit[:, 0])
        rank = 2 * fits + ends_alike
        nearest = jnp.argmin(jnp.where(rank == rank.max(-1, keepdims=True), distance, jnp.inf), axis=-1)
        if self.preference is not None:
            own = self.preference[nearest]
            merit = jnp.sum(own[..., :-1] * embedded.mean[:, None], axis=-1) + own[..., -1]
            nearest = nearest * own.shape[1] + jnp.argmax(merit, axis=-1)
        return jnp.where(fits.any(-1) | (not self.fallback), nearest, BASE)

    def arrays(self) -> dict[str, Any]:
        domain = {f"domain.{key}": array for key, array in self.domain._asdict().items()}
        preference = {} if self.preference is None else {"preference": self.preference}
        return {"scales": self.scales, "routes": self.routes, "endings": self.endings} | domain | preference

    def settings(self) -> dict[str, Any]:
        return {"fallback": self.fallback}

    @classmethod
    def restore(cls, arrays: dict[str, np.ndarray], settings: dict[str, Any]) -> Self:
        domain = Domain(*(arrays[f"domain.{key}"] for key in Domain._fields))
        return cls(arrays["scales"], arrays["routes"], arrays["endings"], domain, arrays.get("preference"), **settings)
