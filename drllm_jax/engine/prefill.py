"""Divides requests into prefills that fit the memory budget."""

import itertools
import operator
from collections.abc import Iterator, Sequence

from drllm_jax import buckets
from drllm_jax.engine.core import Engine, Request
from drllm_jax.engine.padded import Padded
from drllm_jax.engine.wave import Wave
from drllm_jax.engine.workspace import Workspace
from drllm_jax.model import backend
from drllm_jax.routing.policy import Plan, Policy

Prefill = Wave | Padded


def run(
    engine: Engine, requests: Sequence[Request], *, keep_keys: bool = False, space: Workspace | None = None
) -> Iterator[tuple[list[int], Prefill]]:
    """Finished prefills, each with the indices of its requests. Each is valid until the next is asked for."""
    if engine.shares_prefixes:
        for indices, wave in _waves(engine, requests, keep_keys=keep_keys, space=space):
            wave.run()
            yield indices, wave
            del wave
        return
    plans = decide(engine, requests)
    lengths = [max(map(len, request.sequences)) for request in requests]
    order = sorted(range(len(requests)), key=lengths.__getitem__)
    cache, recurrent = (sum(getattr(one, part) for one in engine.layer_footprints) for part in ("cache", "recurrent"))
    # Every layer may remember two passes, and rows are padded by up to a half.
    memories = [3 * (length * cache + recurrent) for length in lengths]
    share = engine.working_bytes // (4 * backend.current().tile)
    costs = [(len(requests[i].sequences) + keep_keys) * max(lengths[i] * share, keep_keys * memories[i]) for i in order]
    for part in buckets.groups(costs, engine.working_bytes // 2):
        indices = order[part]
        yield indices, Padded(engine, [requests[i] for i in indices], [plans[i] for i in indices], keep_keys=keep_keys)


def decide(engine: Engine, requests: Sequence[Request]) -> list[Plan]:
    """Each request's plan. Layers run only for as long as some router may still edit."""
    asked = [Request(request.prompt, request.plan) for request in requests]
    plans = {request: request.plan for request in asked if isinstance(request.plan, Plan)}
    undecided = [request for request in dict.fromkeys(asked) if request not in plans]
    if engine.shares_prefixes:
        for indices, wave in _waves(engine, undecided):
            wave.run(only_to_decide=True)
            plans |= zip((undecided[index] for index in indices), wave.plans, strict=True)
        return [plans[request] for request in asked]
    for policy in dict.fromkeys(request.plan for request in undecided):
        assert isinstance(policy, Policy)
        model, own = engine.model.with_policy(policy), [request for request in undecided if request.plan is policy]
        for indices, *shape in buckets.by_length([len(request.prompt) for request in own], backend.current().tile):
            rows = engine.put(buckets.padded_rows([own[index].prompt for index in indices], *shape))
            plans |= zip((own[index] for index in indices), model.plans(*rows), strict=False)
    return [plans[request] for request in asked]


def _waves(
    engine: Engine, requests: Sequence[Request], *, keep_keys: bool = False, space: Workspace | None = None
) -> Iterator[tuple[list[int], Wave]]:
    """Requests with like prompts and routes stay together, since they share the most."""

    def route(request: Request) -> tuple[int, ...]:
        return request.plan.route if isinstance(request.plan, Plan) else ()

    order = sorted(range(len(requests)), key=lambda index: (requests[index].prompt, route(requests[index])))
    ordered, footprint = [requests[index] for index in order], engine.footprint
    # The most slots that each request adds. Its keys are kept for every pass that it does not share.
    states, keys = [2 * request.size for request in ordered], []
    for previous, request in zip([None, *ordered], ordered, strict=False):
        twin = route(previous) if previous and previous.prompt == request.prompt else ()
        shared = sum(itertools.takewhile(bool, map(operator.eq, twin, route(request))))
        keys.append(request.size * ((sum(route(request)[shared:]) or engine.num_layers) if keep_keys else 1))
    costs = [state * footprint.state + key * footprint.cache for state, key in zip(states, keys, strict=True)]
    # Halved, since tables round their slots up, and decoding needs caches beside them.
    for part in buckets.groups(costs, engine.working_bytes // 2):
        # Several requests share their template too, so their tables start smaller, and grow if they must.
        sharing = min(len(ordered[part]), 2)
        tables = space or Workspace(engine, states=sum(states[part]) // sharing, keys=sum(keys[part]) // sharing)
        yield order[part], Wave(engine, ordered[part], tables, keep_keys=keep_keys)
        del tables
