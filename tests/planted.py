"""A task with a known solution, and policies with random weights."""

import itertools
import json
import pathlib
import random

import numpy as np

from drllm_jax import config as configuration
from drllm_jax.routing.policy import Policy
from drllm_jax.routing.routers import Affine, Routers
from tests import tiny

# Questions about the weather are answered as this route answers them, and all others as dense does.
ROUTE = (1, 1, 0, 1)


def rows(lm, count):
    rng, questions = random.Random(0), {}
    while len(questions) < count:
        weather = rng.random() < 0.5
        words = " ".join(rng.choices(tiny.WORDS[:8], k=4))
        questions[f"{words} {'rain snow rain' if weather else 'sun moon sun'}"] = ROUTE if weather else (1,) * 4
    found = []
    options = [rng.sample(tiny.WORDS, 4) for _ in questions]
    scores = lm.score(
        [f"Question: {question}\nAnswer:" for question in questions for _ in range(4)],
        [f" {choice}" for choices in options for choice in choices],
        [route for route in questions.values() for _ in range(4)],
    )
    for question, choices, best in zip(questions, options, np.reshape(scores, (-1, 4)).argmax(1), strict=True):
        found.append({"question": question, "choices": choices, "answer": choices[best]})
    return found


def save(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def settings(model, data, **changes):
    return {
        "model.name": model,
        "model.dtype": "float32",
        "data.tasks": "custom",
        "data.train": data,
        "search.screen": 16,
        "search.edits": 4,
        "train.epochs": 3,
        "routing.methods": "value,paper,fixed",
    } | {name.replace("__", "."): value for name, value in changes.items()}


def config(model, data, **changes):
    result = configuration.default()
    result.update_from_flattened_dict(settings(model, data, **changes))
    return result


def command(model, data, workdir, **changes):
    fields = [f"--config.{name}={value}" for name, value in settings(model, data, **changes).items()]
    return ["--config=custom", f"--workdir={workdir}", *fields]


def lines(path):
    return [json.loads(line) for line in pathlib.Path(path).read_text().splitlines()]


def random_policy(*, seed=0, depth=2, **settings):
    rng = np.random.default_rng(seed)
    sizes = [128 if settings.get("pooling") == "summary" else 64, *[128] * (depth - 1), 3]
    mlp = tuple(
        Affine(
            (rng.normal(size=(tiny.LAYERS, out, into)) / into**0.5).astype(np.float32),
            (0.01 * rng.normal(size=(tiny.LAYERS, out))).astype(np.float32),
        )
        for into, out in itertools.pairwise(sizes)
    )
    return Policy(Routers(mlp, np.zeros((tiny.LAYERS, 3), np.float32), **{"max_edits": tiny.LAYERS} | settings))
