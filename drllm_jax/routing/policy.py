"""The policy: one `start` at the embeddings, and one `step` before each layer. Nothing else in JAX decides."""

import dataclasses
import functools
import hashlib
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from drllm_jax.routes import EXECUTE, Route, dense
from drllm_jax.routing.gates import BASE, Gates
from drllm_jax.routing.pooling import Pooled
from drllm_jax.routing.routers import Routers
from drllm_jax.storage import digest


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """Routers, or gates."""

    routers: Routers | None = None
    gates: Gates | None = None

    @classmethod
    def fixed(cls, route: Route, width: int) -> Self:
        return cls(Routers.fixed(route, width))

    @property
    def part(self) -> Routers | Gates:
        part = self.routers or self.gates
        assert part
        return part

    @property
    def num_layers(self) -> int:
        return len(self.part.bias) if isinstance(self.part, Routers) else self.part.routes.shape[1]

    @property
    def windows(self) -> int:
        return self.routers.windows if self.routers else 1

    def scales(self, profile: Int[Array, " rows"], width: int) -> Float[Array, "rows layers 2 width"]:
        ones = jnp.ones((len(profile), self.num_layers, 2, width))
        return jnp.where(profile[:, None, None, None] == BASE, ones, self.gates.scales[profile]) if self.gates else ones

    def plans(self, profiles: list[int]) -> list["Plan"]:
        """Before any router has edited them."""
        gated = {profile: Plan.of(self.gates, profile) for profile in set(profiles) - {BASE}} if self.gates else {}
        base = Plan(dense(self.num_layers))
        return [gated.get(profile, base) for profile in profiles]

    def without_fallback(self) -> "Policy":
        if isinstance(self.part, Gates):
            return Policy(gates=dataclasses.replace(self.part, fallback=False))
        return Policy(dataclasses.replace(self.part, domain=None))

    @property
    def only_plan(self) -> "Plan | None":
        """What every prompt gets that does not fall back, if that is one plan. A stock model can hold it."""
        if isinstance(self.part, Gates):
            return Plan.of(self.part, 0) if len(self.part.routes) == 1 else None
        return Plan(route) if (route := self.part.fixed_route) else None

    def arrays(self) -> dict[str, np.ndarray]:
        """With `settings`, the stored form."""
        return {name: np.asarray(array, np.float32) for name, array in self.part.arrays().items()}

    def settings(self) -> dict[str, Any]:
        return self.part.settings()

    @classmethod
    def restore(cls, arrays: dict[str, np.ndarray], settings: dict[str, Any]) -> Self:
        if "scales" in arrays:
            return cls(gates=Gates.restore(arrays, settings))
        return cls(Routers.restore(arrays, settings))

    @functools.cached_property
    def identity(self) -> str:
        return digest(self.settings(), {name: _hash(array) for name, array in self.arrays().items()})


@dataclasses.dataclass(frozen=True)
class Plan:
    """What a policy decided for one prompt. Plans that compute the same are equal."""

    route: Route
    gates_identity: str = ""
    scales: Any = dataclasses.field(default=None, compare=False, repr=False)  # [layers, 2, width], or None

    @classmethod
    def gated(cls, route: Route, scales: np.ndarray) -> "Plan":
        return cls(route, _hash(scales), scales)

    @classmethod
    def of(cls, gates: Gates, profile: int) -> "Plan":
        return cls.gated(tuple(np.asarray(gates.routes[profile], int).tolist()), np.asarray(gates.scales[profile]))

    @property
    def identity(self) -> str:
        return digest(self.route, self.gates_identity)


class State(NamedTuple):
    route: Int[Array, "rows layers"]  # layers that no router has reached yet count 1
    profile: Int[Array, " rows"]
    is_open: Bool[Array, " rows"]  # whether a router may still edit the row
    embedded: Pooled | None  # for routers that read the embeddings


@jax.jit
def start(policy: Policy, embedded: Pooled) -> State:
    """Gates settle a prompt's whole route here."""
    rows = len(embedded.summary)
    route, profile = jnp.full((rows, policy.num_layers), EXECUTE), jnp.full(rows, BASE)
    if policy.gates:
        profile = policy.gates.profile(embedded)
        route = jnp.where(profile[:, None] == BASE, route, policy.gates.routes[profile].astype(route.dtype))
    is_open = jnp.full(rows, bool(policy.routers and policy.routers.max_edits))
    return State(route, profile, is_open, embedded if policy.routers and policy.routers.embeddings_only else None)


@jax.jit
def step(policy: Policy, layer: Int[ArrayLike, ""], state: State, pooled: Pooled) -> State:
    """Sets `route[:, layer]` from the states that enter the layer. A prompt outside the domain stays dense."""
    routers = policy.routers
    assert routers
    is_open = state.is_open
    if routers.domain:
        # Only prompts without an edit so far are tested, since the statistics describe the dense route.
        domain = jax.tree.map(lambda array: array[layer], routers.domain)
        is_open &= jnp.any(state.route != EXECUTE, axis=1) | (domain.distance(pooled.summary) <= domain.limit)
    route = state.route.at[:, layer].set(jnp.where(is_open, routers.counts(layer, state.embedded or pooled), EXECUTE))
    return state._replace(route=route, is_open=is_open & (jnp.sum(route != EXECUTE, axis=1) < routers.max_edits))


def _hash(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array, np.float32).tobytes()).hexdigest()[:20]
