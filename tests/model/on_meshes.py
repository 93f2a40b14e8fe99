"""Prints what one model does on several meshes. Needs eight devices."""

import collections
import json
import sys

import jax

from drllm_jax import RoutedLM, routes
from drllm_jax.search.driver import search_chunk
from drllm_jax.search.sweep import Sweep
from drllm_jax.tasks import arc, prompts
from drllm_jax.tasks.task import Example
from tests import planted, tiny

found = {}
for mesh in ((1, 1), (8, 1), (2, 4), (1, 8)):
    replicas = RoutedLM.from_pretrained(sys.argv[1], dtype="float32", mesh=mesh).replicas
    replies = RoutedLM(replicas, planted.random_policy()).generate(tiny.random_prompts(range(2, 10)), 5)
    questions = [
        prompts.ask("", Example(word, word, "B", tiny.WORDS[:3]), arc.RANKED, replicas.tokenizer)
        for word in tiny.WORDS[:8]
    ]

    def sweep(decoder, part, tokenizer=replicas.tokenizer):
        proposers = {question: Sweep(routes.one_edit_routes(tiny.LAYERS)) for question in part}
        return list(search_chunk(decoder, tokenizer, proposers).values())

    held = collections.Counter()
    for array in jax.tree.leaves(replicas.decoders):
        for shard in array.addressable_shards:
            held[shard.device] += shard.data.nbytes
    found["{}x{}".format(*mesh)] = {
        "tokens": [reply.token_ids for reply in replies],
        "routes": [reply.route for reply in replies],
        "verdicts": [rollout.correct for rollouts in replicas.split(sweep, questions) for rollout in rollouts],
        "bytes": list(held.values()),
        "planned": replicas.layout.weight_bytes,
    }
print(json.dumps(found))
