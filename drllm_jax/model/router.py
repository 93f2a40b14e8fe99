"""The per-layer routers, and the one policy that turns their logits into a route."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from drllm_jax.routes import EXECUTE, REPEAT, SKIP, Route

NEUTRAL_KNOB = -0.5
# A bias that no router's logit overcomes.
FORBIDDEN = -1e9


class Pooled(NamedTuple):
    """What routers may see of the states that enter a layer."""

    windows: Float[Array, "rows windows width"]  # the paper's pooling
    used: Bool[Array, "rows windows"]  # a prompt of T tokens fills min(windows, T)
    # The last token beside the mean of all but the first, whose huge activations would drown the rest.
    # Windows drop up to seven final tokens, which can be the whole question.
    summary: Float[Array, "rows 2*width"]


def pool(states: Float[Array, "rows tokens width"], lengths: Int[Array, " rows"], windows: int) -> Pooled:
    """Pools each row's first `lengths` tokens."""
    token, length, window = jnp.arange(states.shape[1]), lengths[:, None, None], jnp.arange(windows)[:, None]
    used = window < length
    members = [
        used & (token // (length // jnp.minimum(windows, length)) == window),
        token == length - 1,
        (token >= jnp.minimum(length - 1, 1)) & (token < length),
    ]
    weights = jnp.concatenate(members, axis=1).astype(jnp.float32)
    weights /= jnp.maximum(weights.sum(-1, keepdims=True), 1)
    means = jnp.einsum("rwt,rtd->rwd", weights, states, precision="highest")
    return Pooled(means[:, :windows], used[..., 0], means[:, windows:].reshape(len(states), -1))


class Linear(NamedTuple):
    weight: Any  # [layers, out, in]
    bias: Any  # [layers, out]


def router_logits(
    mlp: tuple[Linear, ...], inputs: Float[Array, "rows windows in"], used: Bool[Array, "rows windows"]
) -> Float[Array, "rows 3"]:
    """One layer's MLP on each window, averaged over the windows."""
    x = inputs
    for index, linear in enumerate(mlp):
        x = jax.nn.gelu(x, approximate=True) if index else x
        x = jnp.einsum("rwi,oi->rwo", x, linear.weight, precision="highest") + linear.bias
    return jnp.mean(x, axis=1, where=used[..., None])


def apply_knob(probabilities: Float[Array, "rows 3"], knob: ArrayLike) -> Float[Array, "rows 3"]:
    """The paper's control: linear between all skip (-1), the router (-0.5), execute (0.5) and repeat (1)."""
    points = jnp.array([-1, NEUTRAL_KNOB, 0.5, 1])
    skip, own, execute, repeat = (jnp.interp(knob, points, corner) for corner in jnp.eye(4))
    return own * probabilities + jnp.stack([skip, execute, repeat])


class Domain(NamedTuple):
    """Where the training prompts' summaries lie under the dense route."""

    mean: Any  # [layers, 2 * width]
    scale: Any  # [layers, 2 * width]
    limit: Any  # [layers, 1], on the mean squared standardised summary


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    """Serves every method: thresholds and prices are biases, and a fixed route is biases alone."""

    mlp: tuple[Linear, ...]
    bias: Any  # [layers, 3], added to the logits
    max_edits: int
    knob: float = NEUTRAL_KNOB
    domain: Domain | None = None
    pooling: str = dataclasses.field(default="windows", metadata={"static": True})  # or "summary"
    windows: int = dataclasses.field(default=8, metadata={"static": True})
    # The paper's ablation: every router reads the embeddings instead of its layer's input.
    embeddings_only: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def fixed(cls, route: Route, width: int) -> Self:
        layers = len(route)
        mlp = tuple(
            Linear(np.zeros((layers, out, into), np.float32), np.zeros((layers, out), np.float32))
            for out, into in ((1, width), (3, 1))
        )
        bias = np.where(np.arange(3) == np.array(route)[:, None], 0, FORBIDDEN).astype(np.float32)
        return cls(mlp, bias, max_edits=layers, windows=1)

    def arrays(self) -> dict[str, np.ndarray]:
        """With `settings`, the stored form. Every array's first axis is the layer."""
        parts: dict[str, Any] = {f"linear{index}": linear for index, linear in enumerate(self.mlp, 1)}
        parts |= {"domain": self.domain} if self.domain else {}
        named = {f"{name}.{key}": array for name, part in parts.items() for key, array in part._asdict().items()}
        return {name: np.asarray(array, np.float32) for name, array in (named | {"bias": self.bias}).items()}

    def settings(self) -> dict[str, Any]:
        names = ("max_edits", "knob", "pooling", "windows", "embeddings_only")
        return {name: getattr(self, name) for name in names}

    @classmethod
    def restore(cls, arrays: dict[str, np.ndarray], settings: dict[str, Any]) -> Self:
        depth = sum(name.endswith(".weight") for name in arrays)
        mlp = tuple(Linear(arrays[f"linear{i}.weight"], arrays[f"linear{i}.bias"]) for i in range(1, depth + 1))
        domain = Domain(*(arrays[f"domain.{key}"] for key in Domain._fields)) if "domain.mean" in arrays else None
        return cls(mlp, arrays["bias"], domain=domain, **settings)

    @property
    def num_layers(self) -> int:
        return len(self.bias)

    @property
    def fixed_route(self) -> Route | None:
        """The one route that the biases allow, if they leave no choice."""
        allowed = self.bias > FORBIDDEN / 2
        settled = (allowed.sum(1) == 1).all() and self.knob == NEUTRAL_KNOB
        return tuple(allowed.argmax(1).tolist()) if settled else None

    def at(self, layer: int) -> Self:
        """The policy's arrays for one layer."""
        mlp, bias, domain = jax.tree.map(lambda array: array[layer], (self.mlp, self.bias, self.domain))
        return dataclasses.replace(self, mlp=mlp, bias=bias, domain=domain)

    def can_edit(self, layer: int) -> bool:
        return self.knob != NEUTRAL_KNOB or bool(self.bias[layer, [SKIP, REPEAT]].max() > FORBIDDEN / 2)

    def must_look(self, layer: int) -> bool:
        """Whether the layer's router can matter, through an edit or through the domain test."""
        return self.can_edit(layer) or (self.domain is not None and bool(np.isfinite(self.domain.limit[layer, 0])))


@jax.jit
def decide(
    policy: Policy, pooled: Pooled, routed_on: Pooled, edits: Int[Array, " rows"]
) -> tuple[Int[Array, " rows"], Bool[Array, " rows"]]:
    """One layer's counts, and which prompts it finds outside the domain. Those stay dense from here on.

    Only prompts without an edit so far are tested, since the statistics describe the dense route.
    """
    if policy.pooling == "summary":
        inputs, used = routed_on.summary[:, None], routed_on.used[:, :1]
    else:
        inputs, used = routed_on.windows, routed_on.used
    probabilities = jax.nn.softmax(router_logits(policy.mlp, inputs, used) + policy.bias)
    counts = jnp.argmax(apply_knob(probabilities, policy.knob), axis=-1)
    outside = jnp.zeros(len(edits), bool)
    if policy.domain is not None:
        distance = jnp.mean(((pooled.summary - policy.domain.mean) / policy.domain.scale) ** 2, axis=-1)
        outside = (edits == 0) & (distance > policy.domain.limit)
    return jnp.where(outside, EXECUTE, counts), outside
