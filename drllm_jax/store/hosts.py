"""What the hosts of one run tell each other. All of them must make these calls, in the same order.

Messages go through the key-value store of JAX's coordination service, so hosts need no collectives between their
devices. If a host dies, that service ends the others.
"""

import functools
import itertools
import json
import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from jax._src import distributed

_PATIENCE_MS = 14 * 24 * 3600 * 1000
_rounds = itertools.count()


def is_leader() -> bool:
    return jax.process_index() == 0


def say(text: str) -> None:
    if is_leader():
        print(text, flush=True)


def warn(text: str) -> None:
    """From whichever host noticed."""
    print(f"warning: {text}", file=sys.stderr, flush=True)


def barrier() -> None:
    _gather(b"here")


def agree(make: Callable[[], Any]) -> Any:
    """Process 0's JSON result, on every host."""
    return json.loads(_gather(json.dumps(make() if is_leader() else None).encode())[0])


def total[Tree](tree: Tree) -> Tree:
    """The sum over hosts of a tree of NumPy arrays. Each adds in the same order, and so gets the same bits."""
    if jax.process_count() == 1:
        return tree
    leaves, structure = jax.tree.flatten(tree)
    mine = safetensors.numpy.save({str(index): np.array(leaf, order="C") for index, leaf in enumerate(leaves)})
    parts = list(map(safetensors.numpy.load, _gather(mine)))
    sums = [functools.reduce(np.add, (part[str(index)] for part in parts)) for index in range(len(leaves))]
    return jax.tree.unflatten(structure, sums)


def _gather(message: bytes) -> list[bytes]:
    if jax.process_count() == 1:
        return [message]
    client, me, now = distributed.global_state.client, jax.process_index(), next(_rounds)
    assert client
    client.key_value_set_bytes(f"drllm/{now}/{me}", message)
    keys = [f"drllm/{now}/{host}" for host in range(jax.process_count())]
    messages = [client.blocking_key_value_get_bytes(key, _PATIENCE_MS) for key in keys]
    if now:  # every host has reached this round, and so has read the last
        client.key_value_delete(f"drllm/{now - 1}/{me}")
    return messages
