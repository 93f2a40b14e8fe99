"""Prints what the model in each given folder does on meshes. Needs four devices, and is quick without PyTorch."""

import collections
import json
import sys

import jax
import numpy as np

from drllm_jax.engine import generation
from drllm_jax.engine.core import Request
from drllm_jax.engine.replicas import Replicas
from drllm_jax.engine.workspace import Workspace
from drllm_jax.model import convert
from drllm_jax.model.source import Source
from drllm_jax.routing.policy import Policy

PROMPT, ROUTE, CONTINUATION = tuple(range(5, 14)), (2, 1, 0, 1), (3, 4)


def replies(engine, jobs):
    return [(reply.tokens, reply.scores[0].logprob) for reply in generation.generate(engine, jobs)]


def describe(folder, data, model, *, everywhere):
    """Each replica compiles for itself, so only the last one runs, unless `everywhere`."""
    replicas = Replicas(Source(folder), "float32", data, model)
    vars(replicas)["tokenizer"] = None  # it would import transformers
    engines, held = replicas.engines, collections.Counter()
    for shard in (shard for one in engines for part in jax.tree.leaves(one.model) for shard in part.addressable_shards):
        held[shard.device] += shard.data.nbytes
    job = generation.Job(Request(PROMPT, Policy.fixed(ROUTE, engines[0].width), (CONTINUATION,)), 3, lambda _: False)
    if engines[-1].shares_prefixes:
        with jax.transfer_guard_device_to_device("disallow_explicit"):  # tables are made where they belong
            Workspace(engines[-1], states=1, keys=1)
    small = sum(4 * np.prod(array.shape) for array in convert.wanted(replicas.spec) if not array.rule)
    return {
        "replies": replicas.split(replies, [job] * data) if everywhere else replies(engines[-1], [job]),
        "bytes": list(held.values()),
        "planned": replicas.layout.weight_bytes,
        "replicated": int(small),
    }


if __name__ == "__main__":
    first, *others = sys.argv[1:]
    cases = [(first, 2, 2), (first, 1, 4), *((folder, 2, 2) for folder in others)]
    print(json.dumps([[*case, describe(*case, everywhere=case[0] == first)] for case in cases]))
