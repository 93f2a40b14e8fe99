"""Qwen3.5's dense text model: gated DeltaNet layers among gated attention, with RoPE on part of each head."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from drllm_jax.model.attention import Context, Rows
from drllm_jax.model.families.llama import Llama
from drllm_jax.model.layers import Attention, Linear, Projections, RMSNorm, States
from drllm_jax.model.weights import Weights

# Tokens that the delta rule handles with matrix products, between two steps of its recurrence.
_CHUNK = 64


class GatedAttention(Attention):
    """Each query head comes with a gate on its output."""

    @jax.named_scope("attention")
    def __call__(self, x: States, context: Context) -> tuple[States, Any]:
        both, k, v = self.qkv(x)
        by_head = both.reshape(*x.shape[:2], -1, 2, self.head_dim)
        q, gate = (by_head[..., part, :].reshape(*x.shape[:2], -1) for part in range(2))
        mixed, memory = self.mix(q, k, v, context=context)
        return self.out(mixed * jax.nn.sigmoid(gate)), memory


class Recurrent(NamedTuple):
    inputs: Float[Array, "batch kernel-1 channels"]  # the convolution's last ones
    state: Float[Array, "batch heads key_dim value_dim"]


class DeltaNet(nnx.Module):
    shares_prefixes = False  # a state sums up all earlier tokens, so a tree would need one for each branch

    def __init__(self, inputs: Projections, out: Linear, norm: RMSNorm, *, kernel: Array, rates: Any, key_dim: int):
        self.inputs, self.out, self.norm, self.key_dim = inputs, out, norm, key_dim
        self.kernel, self.log_rate, self.rate_bias = map(nnx.Param, (kernel, *rates))

    @jax.named_scope("deltanet")
    def __call__(self, x: States, rows: Rows) -> tuple[States, Recurrent]:
        (batch, tokens, _), real = x.shape, rows.real[..., None]
        qkv, z, write, decay = self.inputs(x * real)
        heads, kernel = write.shape[-1], self.kernel.get_value()[:, 0].T
        past = rows.past or Recurrent(
            jnp.zeros((batch, len(kernel) - 1, qkv.shape[-1])),
            jnp.zeros((batch, heads, self.key_dim, z.shape[-1] // heads)),
        )
        seen = jnp.concatenate([past.inputs, qkv], axis=1)
        qkv = jax.nn.silu(sum(seen[:, lag : lag + tokens] * taps for lag, taps in enumerate(kernel)))
        ends = jnp.max(rows.real * jnp.arange(1, tokens + 1), axis=1)
        inputs = jnp.take_along_axis(seen, (ends[:, None] + jnp.arange(len(kernel) - 1))[..., None], axis=1)

        def unit(x: Array) -> Array:
            x = x.reshape(batch, tokens, -1, self.key_dim)
            return jnp.repeat(x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6), heads // x.shape[2], axis=2)

        q, k = map(unit, jnp.split(qkv[..., : -z.shape[-1]], 2, axis=-1))
        v = qkv[..., -z.shape[-1] :].reshape(batch, tokens, heads, -1)
        # Padding neither writes to the state nor lets it decay.
        log_decay = -jnp.exp(self.log_rate.get_value()) * jax.nn.softplus(decay + self.rate_bias.get_value()) * real
        y, state = delta_rule(q * self.key_dim**-0.5, k, v, jax.nn.sigmoid(write) * real, log_decay, past.state)
        return self.out(self.norm(y).reshape(z.shape) * jax.nn.silu(z)), Recurrent(inputs, state)


def delta_rule(
    q: Float[Array, "batch tokens heads key_dim"],
    k: Float[Array, "batch tokens heads key_dim"],
    v: Float[Array, "batch tokens heads value_dim"],
    write: Float[Array, "batch tokens heads"],
    log_decay: Float[Array, "batch tokens heads"],
    state: Float[Array, "batch heads key_dim value_dim"],
) -> tuple[Float[Array, "batch tokens heads value_dim"], Array]:
    """For each token: `S *= decay`, then `S += k ⊗ write * (v - k S)`, and the output is `q S`.

    Within a chunk, the corrections `write * (v - k S)` solve one triangular system.
    """
    tokens = q.shape[1]
    size = min(tokens, _CHUNK)

    def in_chunks(x: Array) -> Float[Array, "chunks batch heads size features"]:
        x = jnp.pad(x, ((0, 0), (0, -tokens % size), (0, 0), (0, 0)))
        return x.reshape(len(x), -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    def advance(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        q, k, v, write, log_decay = chunk
        since_start = jnp.cumsum(log_decay, axis=-2)
        between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), since_start - since_start.mT, -jnp.inf))
        corrections = write * (v - (k * jnp.exp(since_start)) @ state)
        if size > 1:
            system = jnp.tril(write * (k @ k.mT) * between, -1)
            corrections = jax.scipy.linalg.solve_triangular(system, corrections, lower=True, unit_diagonal=True)
        y = (q * jnp.exp(since_start)) @ state + (q @ k.mT * between) @ corrections
        whole = since_start[..., -1:, :]
        return state * jnp.exp(whole) + (k * jnp.exp(whole - since_start)).mT @ corrections, y

    with jax.default_matmul_precision("highest"):
        state, y = jax.lax.scan(
            advance, state, tuple(map(in_chunks, (q, k, v, write[..., None], log_decay[..., None])))
        )
    return y.transpose(1, 0, 3, 2, 4).reshape(len(v), -1, *v.shape[2:])[:, :tokens], state


class Qwen3_5(Llama):
    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
    }
    layer_kinds = ("full_attention", "linear_attention")
    has_qk_norm = True
    norm_offset = 1.0

    def default_kind(self, index: int) -> str:
        return "linear_attention" if (index + 1) % self.config["full_attention_interval"] else "full_attention"

    def has_bias(self, projection: str) -> bool:
        return projection != "mlp" and super().has_bias(projection)

    def attention(self, weights: Weights, index: int, *_: Any, **__: Any) -> Any:
        if self.kinds[index] == "full_attention":
            return super().attention(weights, index, GatedAttention, q_parts=2)
        config, weights = self.config, weights / "linear_attn"
        heads, key_dim, value_dim = (
            config[f"linear_{name}"] for name in ("num_value_heads", "key_head_dim", "value_head_dim")
        )
        channels = 2 * config["linear_num_key_heads"] * key_dim + heads * value_dim
        sizes = {"in_proj_qkv": channels, "in_proj_z": heads * value_dim, "in_proj_b": heads, "in_proj_a": heads}
        return DeltaNet(
            weights.projections(sizes, self.width),
            weights.linear("out_proj", self.width, heads * value_dim),
            RMSNorm(weights.array("norm.weight", (value_dim,)), self.norm_eps, offset=0.0),
            kernel=weights.array("conv1d.weight", (channels, 1, config["linear_conv_kernel_dim"])),
            rates=(weights.array("A_log", (heads,)), weights.array("dt_bias", (heads,))),
            key_dim=key_dim,
        )

    def outlets(self, index: int) -> tuple[str, str]:
        return super().outlets(index) if self.kinds[index] == "full_attention" else ("linear_attn.out_proj", "mlp")
