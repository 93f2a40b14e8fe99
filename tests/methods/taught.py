"""Lessons for small models. As a program, it trains on a 2x2 mesh and prints the result."""

import json
import sys

import numpy as np

from drllm_jax import config
from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods import gates, trainer
from drllm_jax.methods.batches import Lesson
from drllm_jax.model.source import Source
from drllm_jax.storage import Folder
from drllm_jax.store.checkpoints import Progress

RECIPE = trainer.Recipe(**config.default().gates.to_dict())


def mixed():
    """Replies and choices, with prefixes in common, and longer than any window."""
    return [
        Lesson((0, 5, 6, 7, 8, 9, 10, 11), ((20, 21, 22),)),
        Lesson((0, 5, 6, 30), ((31,), (32, 33), (32, 34, 35)), 2),
        Lesson((0, 5, 6, 30), ((31,), (36,)), 0),
        Lesson((40,), ((41, 42),)),
    ]


def constant(token):
    prompts = np.random.default_rng(0).integers(10, 300, (16, 5)).tolist()
    return [Lesson(tuple(prompt), ((token,),)) for prompt in prompts]


def train(replicas, folder):
    loop = gates.trainer_for(replicas, np.ones((4, 2, 64), np.float32), RECIPE)
    options = {"steps": 16, "batch_size": 4, "seed": 0, "progress": Progress(Folder(folder), "p"), "title": ""}
    trained = loop.fit(constant(7) + mixed(), constant(7)[:4], (1, 1, 1, 1), drop=2, **options)
    return list(trained.route), trainer.flatten(trained.params).tolist(), trained.history


if __name__ == "__main__":
    print(json.dumps(train(Replicas(Source(sys.argv[1]), "float32", 2, 2), sys.argv[2])))
