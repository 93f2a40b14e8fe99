"""One small MLP for each layer, which chooses the layer's count from the states that enter it."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from drllm_jax.routes import REPEAT, SKIP, Route
from drllm_jax.routing.domain import Domain
from drllm_jax.routing.pooling import Pooled

NEUTRAL_KNOB = -0.5
# A bias that no router's logit overcomes.
FORBIDDEN = -1e9


class Affine(NamedTuple):
    weight: Any  # [layers, out, in]
    bias: Any  # [layers, out]


def router_logits(
    mlp: tuple[Affine, ...], inputs: Float[Array, "rows windows in"], used: Bool[Array, "rows windows"]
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


def _static(default: Any) -> Any:
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Routers:
    """Serves the paper's method, value routers and fixed routes: a threshold is a bias, and so is a fixed route."""

    mlp: tuple[Affine, ...]
    bias: Any  # [layers, 3], added to the logits
    domain: Domain | None = None  # of each layer's summaries along the dense route
    max_edits: int = _static(1)
    knob: float = _static(NEUTRAL_KNOB)
    pooling: str = _static("windows")  # or "summary"
    windows: int = _static(8)
    # The paper's ablation: every router reads the embeddings instead of its layer's input.
    embeddings_only: bool = _static(False)

    @classmethod
    def fixed(cls, route: Route, width: int) -> Self:
        layers = len(route)
        mlp = tuple(
            Affine(np.zeros((layers, out, into), np.float32), np.zeros((layers, out), np.float32))
            for out, into in ((1, width), (3, 1))
        )
        bias = np.where(np.arange(3) == np.array(route)[:, None], 0, FORBIDDEN).astype(np.float32)
        return cls(mlp, bias, max_edits=layers, windows=1)

    def counts(self, layer: Int[ArrayLike, ""], pooled: Pooled) -> Int[Array, " rows"]:
        mlp, bias = jax.tree.map(lambda array: array[layer], (self.mlp, self.bias))
        if self.pooling == "summary":
            logits = router_logits(mlp, pooled.summary[:, None], pooled.used[:, :1])
        else:
            logits = router_logits(mlp, pooled.windows, pooled.used)
        return jnp.argmax(apply_knob(jax.nn.softmax(logits + bias), self.knob), axis=-1)

    def guarded(self, domain: Domain) -> Self:
        """With a fallback: prompts are tested at the embeddings, and before each possible edit."""
        tested = np.array([layer == 0 or self.can_edit(layer) for layer in range(len(self.bias))])
        limit = np.where(tested[:, None], domain.limit, np.inf).astype(np.float32)
        return dataclasses.replace(self, domain=domain._replace(limit=limit))

    def can_edit(self, layer: int) -> bool:
        return self.knob != NEUTRAL_KNOB or bool(self.bias[layer, [SKIP, REPEAT]].max() > FORBIDDEN / 2)

    def must_look(self, layer: int) -> bool:
        """Whether the layer's router can matter, through an edit or through the domain test."""
        return self.can_edit(layer) or (self.domain is not None and bool(np.isfinite(self.domain.limit[layer, 0])))

    @property
    def fixed_route(self) -> Route | None:
        """The one route that the biases allow, if they leave no choice."""
        allowed = self.bias > FORBIDDEN / 2
        settled = (allowed.sum(1) == 1).all() and self.knob == NEUTRAL_KNOB
        return tuple(allowed.argmax(1).tolist()) if settled else None

    def arrays(self) -> dict[str, Any]:
        """With `settings`, the stored form. Every array's first axis is the layer."""
        parts: dict[str, Any] = {f"linear{index}": linear for index, linear in enumerate(self.mlp, 1)}
        parts |= {"domain": self.domain} if self.domain else {}
        named = {f"{name}.{key}": array for name, part in parts.items() for key, array in part._asdict().items()}
        return named | {"bias": self.bias}

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("max_edits", "knob", "pooling", "windows", "embeddings_only")}

    @classmethod
    def restore(cls, arrays: dict[str, np.ndarray], settings: dict[str, Any]) -> Self:
        depth = sum(name.endswith(".weight") for name in arrays)
        mlp = tuple(Affine(arrays[f"linear{i}.weight"], arrays[f"linear{i}.bias"]) for i in range(1, depth + 1))
        domain = Domain(*(arrays[f"domain.{key}"] for key in Domain._fields)) if "domain.mean" in arrays else None
        return cls(mlp, arrays["bias"], domain, **settings)
