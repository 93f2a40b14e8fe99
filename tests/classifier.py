"""A finished classification run, with more labels than are all scored in full."""

import functools
import random

from drllm_jax import pipeline
from tests import planted, tiny

LABELS = (*tiny.WORDS[:8], "red cat", "red dog")


@functools.cache
def run(model, base):
    """The workdir, and its test texts in order."""
    folder, rng = base / "classifier", random.Random(0)
    folder.mkdir()
    texts = list(dict.fromkeys(" ".join(rng.sample(tiny.WORDS, 5)) for _ in range(150)))
    rows = [{"text": text, "label": LABELS[index % len(LABELS)]} for index, text in enumerate(texts)]
    train, test = planted.save(folder / "train.jsonl", rows[20:]), planted.save(folder / "test.jsonl", rows[:20])
    changes = {"routing__methods": "gates", "routing__ship": "gates", "gates__min_steps": 4, "gates__max_steps": 4}
    pipeline.execute(planted.config(model, train, data__test=test, **changes), str(folder / "run"))
    asked = [row["prompt"] for row in planted.lines(folder / "run/eval/predictions.jsonl") if row["method"] == "dense"]
    return folder / "run", [next(text for text in texts if text in prompt) for prompt in asked]
