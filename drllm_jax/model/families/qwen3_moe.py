"""Qwen3-MoE: Qwen3 whose MLPs are mixtures of experts."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from drllm_jax.model import backend
from drllm_jax.model.families.qwen3 import Qwen3
from drllm_jax.model.layers import PRODUCT, States
from drllm_jax.model.weights import Weights


class Experts(nnx.Module):
    """Only the chosen experts run.

    Tokens are sorted into blocks that each belong to one expert, and a loop visits the blocks. `lax.ragged_dot`
    says this more briefly, but outside TPUs XLA expands it into a product with every expert.
    """

    def __init__(self, router: Array, gate: Array, up: Array, down: Array, *, chosen: int, rescale: bool, dtype: Any):
        self.router, self.gate, self.up, self.down = map(nnx.Param, (router, gate, up, down))
        self.chosen, self.rescale, self.dtype = chosen, rescale, dtype

    @property
    def idle_parameters(self) -> int:
        """The weights that a token does not meet."""
        experts = self.gate.shape[0]
        return 3 * self.gate.size // experts * (experts - self.chosen)

    @jax.named_scope("experts")
    def __call__(self, x: States) -> States:
        tokens = x.reshape(-1, x.shape[-1])
        logits = backend.einsum("td,ed->te", tokens, self.router.get_value())
        weights, experts = jax.lax.top_k(jax.nn.softmax(logits), self.chosen)
        weights = weights / weights.sum(-1, keepdims=True) if self.rescale else weights
        seats, owners, size = _blocks(experts.ravel(), logits.shape[1])
        sources = jnp.zeros(len(owners) * size, jnp.int32).at[seats].set(jnp.arange(len(seats)) // self.chosen)
        matrices = self.gate.get_value(), self.up.get_value(), self.down.get_value()

        @jax.checkpoint  # or the backward pass would keep a copy of the weights for each block
        def run(block: tuple[Int[Array, ""], Float[Array, "size width"]]) -> Float[Array, "size width"]:
            # Without the barrier, XLA on a CPU widens all bfloat16 experts before the loop.
            stacks, (expert, x) = jax.lax.optimization_barrier((matrices, block))
            gate, up, down = (stack[expert] for stack in stacks)
            inner = jax.nn.silu(backend.linear(x, gate, self.dtype)) * backend.linear(x, up, self.dtype)
            return backend.linear(inner, down, self.dtype)

        y = jax.lax.map(run, (owners, tokens[sources].reshape(len(owners), size, -1)))
        y = checkpoint_name(y.reshape(len(sources), -1)[seats], PRODUCT).reshape(*weights.shape, -1)
        return jnp.sum(weights[..., None] * y, axis=1).reshape(x.shape)


def _blocks(experts: Int[Array, " picks"], count: int) -> tuple[Int[Array, " picks"], Int[Array, " blocks"], int]:
    """Each pick's seat among all blocks' rows, each block's expert, and the rows in a block."""
    picks = len(experts)

    def most(size: int) -> int:
        """The blocks that the most uneven choice of experts needs."""
        return (picks + min(count, picks) * (size - 1)) // size

    # Small blocks read an expert's weights more often, and large ones hold more padding.
    sizes = (2**power for power in range(picks.bit_length()))
    size = min(sizes, key=lambda size: most(size) * (backend.current().step_overhead + size))
    is_for = experts[:, None] == np.arange(count)
    rank = jnp.sum((jnp.cumsum(is_for, axis=0) - 1) * is_for, axis=1)
    needed = -(-is_for.sum(0) // size)
    ends = jnp.cumsum(needed)
    owners = jnp.minimum(jnp.sum(ends <= jnp.arange(most(size))[:, None], axis=1), count - 1)
    return (ends - needed)[experts] * size + rank, owners, size


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "decoder_sparse_step": 1,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    layer_kinds = ("full_attention",)

    def default_kind(self, index: int) -> str:
        return "full_attention"

    def window(self, index: int) -> int:
        """One for all layers, as in Mistral."""
        return (self.config.get("use_sliding_window") and self.config["sliding_window"]) or 0

    def experts(self, index: int) -> int:
        config = self.config
        is_dense = index in (config.get("mlp_only_layers") or ()) or (index + 1) % config["decoder_sparse_step"]
        return 0 if is_dense else config.get("num_local_experts", config["num_experts"])

    def mlp(self, weights: Weights, index: int) -> Any:
        if not (count := self.experts(index)):
            return super().mlp(weights, index)
        weights, inner = weights / "mlp", self.config["moe_intermediate_size"]

        def stack(name: str, shape: tuple[int, int], rule: str) -> Array:
            return weights.stacked([f"experts.{expert}.{name}.weight" for expert in range(count)], shape, rule)

        return Experts(
            weights.array("gate.weight", (count, self.width)),
            stack("gate_proj", (inner, self.width), "widening"),
            stack("up_proj", (inner, self.width), "widening"),
            stack("down_proj", (self.width, inner), "narrowing"),
            chosen=self.config["num_experts_per_tok"],
            rescale=bool(self.config.get("norm_topk_prob")),
            dtype=weights.dtype,
        )

    def unrolled_config(self, origins: list[int]) -> dict[str, Any]:
        dense = [new for new, old in enumerate(origins) if not self.experts(old)]
        return super().unrolled_config(origins) | {"mlp_only_layers": dense, "decoder_sparse_step": 1}
