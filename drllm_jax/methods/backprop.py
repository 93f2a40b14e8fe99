"""Losses and gradients through the frozen decoder, for whatever small parameters an `Adapter` adds to it.

Like the engine, this runs one layer for each program. So a compilation serves every layer and every depth, a
dropped layer costs nothing, and no weights are stacked or copied.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from drllm_jax.engine.core import Engine, Flat, embed
from drllm_jax.methods.batches import Batch, Reads
from drllm_jax.model import backend
from drllm_jax.model.attention import Context
from drllm_jax.model.layers import PRODUCT, Layer, States

Params = dict[str, Any]  # one layer's
# Whole choices differ by tens of nats. Unsoftened, a few confident errors would make up the loss.
_TEMPERATURE = 4.0


class Passed(NamedTuple):
    states: States
    memory: Any
    # For each token: what the adapter's penalty reads, and the share of the layer's arithmetic that was needed.
    usage: Any = 0.0
    work: Any = 1.0


class Adapter:
    """A way to train a frozen layer. It is hashable, as programs are compiled for it."""

    shares_prefixes = True
    # From (usage, work), each [layers, batch, tokens], and the mask of real tokens, to a term of the loss.
    penalty: Any = None

    def __call__(self, layer: Layer, own: Params, x: States, context: Context) -> Passed:
        raise NotImplementedError


class Step(NamedTuple):
    """One layer that runs."""

    layer: int
    own: Params
    strength: np.float32  # below 1, the layer is fading out


def gradients(
    engine: Engine, adapter: Adapter, steps: Sequence[Step], batch: Batch, weight: float
) -> tuple[Array, list[Params]]:
    """The batch's summed loss, and its gradient for each step. `weight` is that of the batch's penalties."""
    batch = engine.put(batch)
    keep_products = batch.tokens.size * len(steps) * engine.footprint.products <= engine.working_bytes // 2
    x, used = embed(engine.vocabulary, batch.tokens), []
    tapes: list[Tape] = []
    for index, own, strength in steps:
        arguments = (engine.layers[index], own, strength, x, batch.context, adapter)
        if own or tapes:
            (x, *usage), tape = forward(*arguments, keep_products)
            tapes.append(tape)
        else:  # no gradient is needed before the first layer that learns
            x, *usage = _jitted_apply(*arguments)
        used.append(usage)
    loss, dx = head_gradient(engine.vocabulary, x, batch.reads)
    unused = engine.put(np.zeros(batch.tokens.shape, np.float32))
    pressure = _penalty_gradient(used, batch.real, weight, adapter) if adapter.penalty else [unused] * len(steps)
    found: list[Params] = []
    for step in reversed(steps):
        own, dx = backward(engine.layers[step.layer], tapes.pop(), (dx, pressure.pop(), unused)) if tapes else ({}, dx)
        found.append(own)
    return loss, found[::-1]


def losses(
    engine: Engine, adapter: Adapter, steps: Sequence[Step], batch: Batch, without: Sequence[int] = ()
) -> tuple[list[Array], list[Array]]:
    """The summed loss with each layer of `without` left out in turn, and last with none; and each step's work."""
    batch = engine.put(batch)

    def run(step: Step, x: States) -> tuple[States, Array, Array]:
        return _jitted_apply(engine.layers[step.layer], step.own, step.strength, x, batch.context, adapter)

    x, found, work = embed(engine.vocabulary, batch.tokens), {}, []
    for position, step in enumerate(steps):
        if step.layer in without:
            y = functools.reduce(lambda y, later: run(later, y)[0], steps[position + 1 :], x)
            found[step.layer] = _head_loss(engine.vocabulary, y, batch.reads)
        x, _, share = run(step, x)
        work.append(share)
    return [*(found[index] for index in without), _head_loss(engine.vocabulary, x, batch.reads)], work


def reply_loss(logprobs: Float[Array, " reads"], reads: Reads) -> Float[Array, ""]:
    """The gold reply's negative log-likelihood, or the cross-entropy among the choices' summed log-probabilities."""
    size = len(logprobs)
    sums = jax.ops.segment_sum(logprobs, reads.reply, size)
    best = jax.lax.stop_gradient(jax.ops.segment_max(sums, reads.lesson, size))
    shifted = (sums - best[reads.lesson]) / _TEMPERATURE
    among_choices = shifted - jnp.log(jax.ops.segment_sum(jnp.exp(shifted), reads.lesson, size)[reads.lesson])
    return -jnp.sum(reads.likelihood * sums + reads.ranking * among_choices)


@jax.jit
def _head_loss(vocabulary: Flat, x: States, reads: Reads) -> Float[Array, ""]:
    """The head runs only on the states that are read, in blocks where their logits would be large."""
    states = x.reshape(-1, x.shape[-1])[reads.states]
    block = math.gcd(len(states), backend.current().tile // 2) if len(states) > backend.current().tile else len(states)

    def logprobs(start: Any) -> Array:
        logits = vocabulary.module.logits(jax.lax.dynamic_slice_in_dim(states, start, block))
        rows = jnp.clip(reads.rows - start, 0, block - 1)
        found = logits[rows, reads.targets] - jax.nn.logsumexp(logits, axis=-1)[rows]
        return jnp.where(rows == reads.rows - start, found, 0)

    if block == len(states):
        return reply_loss(logprobs(0), reads)
    return reply_loss(jax.lax.map(jax.checkpoint(logprobs), np.arange(0, len(states), block)).sum(0), reads)


head_gradient = jax.jit(jax.value_and_grad(_head_loss, argnums=1))


@functools.partial(jax.jit, static_argnames="adapter")
def _penalty_gradient(used: list[list[Array]], real: Array, weight: float, adapter: Adapter) -> list[Array]:
    usage, work = map(jnp.stack, zip(*used, strict=True))
    return list(weight * jax.grad(adapter.penalty)(usage, work, real))


def _apply(
    layer: Flat, own: Params, strength: Any, x: States, context: Any, adapter: Adapter
) -> tuple[States, Array, Array]:
    y, _, usage, work = adapter(layer.module, own, x, context)
    return y - (1 - strength) * (y - x), usage + jnp.zeros(x.shape[:2]), work + jnp.zeros(x.shape[:2])


_jitted_apply = jax.jit(_apply, static_argnames="adapter")


@functools.partial(jax.tree_util.register_dataclass, data_fields=["pullback"], meta_fields=["weights"])
@dataclasses.dataclass(frozen=True)
class Tape:
    """A layer's backward pass, without the weights: a program that returned them would copy them."""

    pullback: Flat
    weights: tuple[int | None, ...]  # for each leaf of the pullback, the index of the layer's leaf that it is


@functools.partial(jax.jit, static_argnames=("adapter", "keep_products"))
def forward(
    layer: Flat, own: Params, strength: Any, x: States, context: Any, adapter: Adapter, keep_products: bool
) -> tuple[tuple[States, Array, Array], Tape]:
    """The backward pass computes again all but the products, or where memory is short the whole layer."""
    policy = jax.checkpoint_policies.save_only_these_names(*[PRODUCT] * keep_products)
    run = jax.checkpoint(lambda own, x: _apply(layer, own, strength, x, context, adapter), policy=policy)
    y, pullback = jax.vjp(run, own, x)
    flat, known = Flat.of(pullback), {id(leaf): index for index, leaf in enumerate(layer.leaves)}
    kept = [None if id(leaf) in known else leaf for leaf in flat.leaves]
    return y, Tape(Flat(kept, flat.structure), tuple(known.get(id(leaf)) for leaf in flat.leaves))


@jax.jit
def backward(layer: Flat, tape: Tape, cotangents: tuple[States, Array, Array]) -> tuple[Params, States]:
    pairs = zip(tape.pullback.leaves, tape.weights, strict=True)
    leaves = [leaf if index is None else layer.leaves[index] for leaf, index in pairs]
    return Flat(leaves, tape.pullback.structure).module(cotangents)
