"""The most accurate candidate that runs at most a given share of the layers, on average."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from drllm_jax import routes
from drllm_jax.errors import InputError
from drllm_jax.evaluate import selection
from drllm_jax.evaluate.candidates import Candidates
from drllm_jax.evaluate.selection import Choice
from drllm_jax.evaluate.shipped import NAMES
from drllm_jax.model import router
from drllm_jax.model.router import Policy, Pooled
from drllm_jax.search.store import describe
from drllm_jax.tasks.prompts import Question
from drllm_jax.train import domain, features, value

_CORRECTIONS = 2


def choose(candidates: Candidates, budget: float, validation: Sequence[Question], free: Choice) -> Choice:
    """`free` is what would ship without a budget. Accuracy and depth are measured on `validation`."""
    layers = len(candidates.dense)
    limit = budget * layers + 1e-9
    if limit < 1:
        raise InputError(f"a budget of {budget} leaves less than one of the model's {layers} layers")
    if (free.tried[free.name].mean_layers if free.name in free.tried else layers) <= limit:
        return free._replace(reason=f"{free.reason} That meets the budget of {budget:.0%}.")

    skips = math.ceil(layers - limit)
    forced = candidates.mildest_skips(max(skips - 1, 0))
    fixed = Policy.fixed(
        routes.edited(candidates.dense, candidates.mildest_skips(skips), routes.SKIP), candidates.width
    )
    priced, aim = _pricing(candidates, forced, validation), limit
    policies = {"value": priced(aim), "fixed": domain.guard(fixed, candidates.domain)}
    tried = selection.validate(candidates, policies, validation)
    # Pricing reads dense features, which shift after a forced skip. A real pass corrects its aim.
    for _ in range(_CORRECTIONS if forced else 0):
        if (excess := tried["value"].mean_layers - limit) > 0:
            aim -= excess + 0.03
            tried |= selection.validate(candidates, {"value": priced(aim)}, validation)
    if tried["value"].mean_layers > limit:
        del tried["value"]
    # Prompts that fall back to dense can take a fixed route a little past a budget that it meets exactly.
    if tried["fixed"].mean_layers > limit + 0.005 * layers:
        tried |= selection.validate(candidates, {"fixed": fixed}, validation)

    name = max(tried, key=lambda name: tried[name].gain.delta)
    policy, gain, depth = tried[name]
    low, high = gain.interval()
    reason = (
        f"Ships {NAMES[name]} for the budget of {budget:.0%}: {depth / layers:.1%} of the layers, and "
        f"{100 * gain.delta:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f}) on {gain.n} validation questions."
    )
    return Choice(name, policy, reason, tried)


def _pricing(candidates: Candidates, forced: list[int], validation: Sequence[Question]) -> Callable[[float], Policy]:
    """From a mean depth to the value routers with the lowest price for a layer that reaches it."""
    summaries = features.load(candidates.store, dict.fromkeys(validation, candidates.dense), windows=None)
    model, known, questions = candidates.value_model, candidates.domain, list(map(describe, validation))

    def calibrate(aim: float) -> Policy:
        def at(price: float) -> Policy:
            return domain.guard(model.policy(price=price, forced=forced), known)

        low, high = 0.0, 1.0
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (low, middle) if _simulated_depth(at(middle), summaries) <= aim else (middle, high)
        return at(high)

    inputs = ["budget", value.VERSION, forced, questions]
    return lambda aim: candidates.agreed_policy([*inputs, aim], lambda: calibrate(aim))


def _simulated_depth(policy: Policy, summaries: np.ndarray) -> float:
    rows = summaries.shape[1]
    depth, edits, active = np.full(rows, policy.num_layers), np.zeros(rows, np.int32), np.ones(rows, bool)
    for layer in filter(policy.must_look, range(policy.num_layers)):
        pooled = Pooled(None, np.ones((rows, 1), bool), np.asarray(summaries[layer]))  # type: ignore[arg-type]
        counts, outside = map(np.asarray, router.decide(policy.at(layer), pooled, pooled, edits))
        change = np.where(active, counts - routes.EXECUTE, 0)
        depth, edits = depth + change, edits + (change != 0)
        active &= ~outside & (edits < policy.max_edits)
    return float(depth.mean())
