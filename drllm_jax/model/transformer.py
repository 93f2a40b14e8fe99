"""The routed forward pass. It defines what the engine and the exports must compute."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from drllm_jax import routes as route_ops
from drllm_jax.errors import InputError
from drllm_jax.model.attention import Rows
from drllm_jax.model.layers import Layer, States, Vocabulary
from drllm_jax.model.sharding import replicate
from drllm_jax.routes import EXECUTE, REPEAT, SKIP
from drllm_jax.routing import policy as policies
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.routing.pooling import pool


class Output(NamedTuple):
    logits: Float[Array, "batch tokens vocab"] | None
    routes: Int[Array, "batch layers"]
    states: States  # what leaves the last layer, before the final norm
    # What enters each layer, and last `states`.
    hidden_states: tuple[States, ...] | None
    # For each layer, the memory of its first pass and of its second. A pass that no row needs leaves None, or zeros.
    memories: tuple[tuple[Any, Any], ...] | None


class Transformer(nnx.Module):
    """A frozen decoder, each of whose layers is skipped, executed or repeated for each row."""

    def __init__(self, vocabulary: Vocabulary, layers: Sequence[Layer], policy: Policy | None = None):
        self.vocabulary, self.layers = vocabulary, nnx.List(layers)
        self.policy = None if policy is None else nnx.Param(replicate(policy, vocabulary.mesh))

    def with_policy(self, policy: Policy | None) -> "Transformer":
        """Shares this model's weights."""
        return Transformer(self.vocabulary, list(self.layers), policy)

    def __call__(
        self,
        tokens: Int[ArrayLike, "batch tokens"],
        mask: ArrayLike | None = None,
        routes: Any = None,
        *,
        gates: Float[ArrayLike, "*#batch layers 2 width"] | None = None,
        prompt_lengths: Int[ArrayLike, " batch"] | None = None,
        logits: bool = True,
        hidden_states: bool = False,
        memories: bool = False,
    ) -> Output:
        """
        Args:
            mask: 0 for padding, on either side.
            routes: counts for each layer, or for each row and layer. They replace the whole policy.
            gates: what to scale each attention's and each MLP's output by, instead of the policy's gates.
            prompt_lengths: how many of a row's unpadded tokens the policy may see. Default: all.
            logits, hidden_states, memories: what to return.
        """
        _check_tokens(tokens, mask, self.vocabulary.table.weight.shape[0])
        tokens = jnp.asarray(tokens)
        rows = _rows(tokens, mask, prompt_lengths)
        x = self.vocabulary.embed(tokens)
        batch, depth = len(x), len(self.layers)
        policy = self.policy.get_value() if self.policy is not None and routes is None else None
        chosen, scales = _counts(routes, batch, depth), jnp.ones((1, depth, 2, x.shape[-1]))
        if policy:
            state = policies.start(policy, pool(x, tokens, rows.positions, rows.prompt, policy.windows))
            chosen, scales = state.route, policy.scales(state.profile, x.shape[-1])
        scales = scales if gates is None else _gates(gates, (batch, depth, 2, x.shape[-1]))

        entering, remembered = [], []
        for index, layer in enumerate(self.layers):
            if policy and policy.routers:
                pooled = pool(x, tokens, rows.positions, rows.prompt, policy.windows)
                state = policies.step(policy, index, state, pooled)
                chosen = state.route
            entering += [x] * hidden_states
            x, memory = routed_layer(layer, x, rows, chosen[:, index], scales[:, index], remember=memories)
            remembered.append(memory)
        return Output(
            _logits(self.vocabulary, x) if logits else None,
            jnp.asarray(chosen),
            x,
            (*entering, x) if hidden_states else None,
            tuple(remembered) if memories else None,
        )

    def plans(self, tokens: Int[Array, "batch tokens"], mask: Array) -> list[Plan]:
        """What the policy decides for each row, on the host."""
        assert self.policy is not None
        policy, rows = self.policy.get_value(), _rows(tokens, mask, None)
        if policy.routers:
            return [Plan(tuple(route)) for route in self(tokens, mask, logits=False).routes.tolist()]
        state = policies.start(policy, pool(self.vocabulary.embed(tokens), tokens, rows.positions, rows.prompt, 1))
        return policy.plans(state.profile.tolist())


def routed_layer(
    layer: Layer,
    x: States,
    rows: Rows,
    counts: Int[Array, " batch"],
    gates: Float[Array, "#batch 2 width"],
    remember: bool,
) -> tuple[States, tuple[Any, Any]]:
    """Skips, executes or repeats one layer, row by row.

    `lax.switch` saves work only on a scalar index, since under `vmap` it runs every branch. So it follows the
    batch's largest count, and rows that need less keep their states. Counts that are known need no switch.
    """

    def passes(most: int, blank: Any = None) -> tuple[States, tuple[Any, Any]]:
        y, memories = x, [blank, blank]
        for done in range(most):
            y, memories[done] = _masked_pass(layer, y, rows, counts > done, gates, remember)
        return y, (memories[0], memories[1])

    if not _is_traced(counts):
        return passes(int(np.max(np.asarray(counts))))
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: passes(EXECUTE)[1][0]))
    return jax.lax.switch(counts.max(), [functools.partial(passes, most, blank) for most in (SKIP, EXECUTE, REPEAT)])


@functools.partial(jax.jit, static_argnames="remember")
def _masked_pass(
    layer: Layer, x: States, rows: Rows, active: Array, gates: Array, remember: bool
) -> tuple[States, Any]:
    y, memory = layer(x, rows, gates)
    return jnp.where(active[:, None, None], y, x), memory if remember else None


_logits = jax.jit(Vocabulary.logits)


def _is_traced(value: Any) -> bool:
    return any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves(value))


def _check_tokens(tokens: Any, mask: Any, vocab: int) -> None:
    is_traced = _is_traced((tokens, mask))
    tokens = jnp.asarray(tokens) if is_traced else np.asarray(tokens)
    is_integer = jnp.issubdtype(tokens.dtype, jnp.integer)
    if tokens.ndim != 2 or not tokens.size or not is_integer or (mask is not None and np.shape(mask) != tokens.shape):
        raise InputError(f"tokens must be integers of shape [batch, tokens], like any mask, not {list(tokens.shape)}")
    # JAX would quietly read the nearest embedding instead.
    if not is_traced and np.any((tokens < 0) | (tokens >= vocab), where=mask is None or np.asarray(mask, bool)):
        raise InputError(f"token ids must lie between 0 and {vocab - 1}")


def _gates(gates: ArrayLike, shape: tuple[int, ...]) -> Float[Array, "#batch layers 2 width"]:
    gates = jnp.array(gates, ndmin=4)
    if gates.ndim != 4 or any(size not in (1, wanted) for size, wanted in zip(gates.shape, shape, strict=True)):
        raise InputError(f"gates must broadcast to {list(shape)}, which {list(gates.shape)} does not")
    return jnp.broadcast_to(gates, (len(gates), *shape[1:]))


def _rows(tokens: Array, mask: ArrayLike | None, prompt_lengths: ArrayLike | None) -> Rows:
    real = jnp.ones(tokens.shape, bool) if mask is None else jnp.asarray(mask, bool)
    positions = jnp.maximum(jnp.cumsum(real, axis=1) - 1, 0)
    prompt = real if prompt_lengths is None else real & (positions < jnp.asarray(prompt_lengths).reshape(-1, 1))
    return Rows(positions, real, prompt)


def _counts(routes: Any, batch: int, depth: int) -> Int[Array, "batch layers"]:
    if routes is None:
        routes = route_ops.dense(depth)
    elif not _is_traced(routes):
        routes = routes.tolist() if hasattr(routes, "tolist") else routes
        is_one = isinstance(routes, str) or all(
            getattr(count, "ndim", None) == 0 or isinstance(count, int) for count in routes
        )
        routes = [route_ops.parse(route, depth) for route in ([routes] if is_one else routes)]
    arrays = jnp if _is_traced(routes) else np  # known counts stay on the host, also under `jit`
    counts = arrays.asarray(routes, np.int32)
    if counts.shape not in ((depth,), (1, depth), (batch, depth)):
        raise InputError(f"routes must have the shape [{batch}, {depth}] or [{depth}], not {list(counts.shape)}")
    return arrays.broadcast_to(counts, (batch, depth))
