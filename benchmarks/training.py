"""Gate training, against PEFT's (IA)^3 on the same batches and the same loss."""

import tempfile
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
import peft
import torch

from benchmarks import inputs
from benchmarks.bench import Bench, timed, warmed
from benchmarks.stock import Stock, logprobs
from drllm_jax import config, routes
from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods import gates
from drllm_jax.methods.batches import Lesson
from drllm_jax.methods.trainer import Recipe
from drllm_jax.storage import Folder
from drllm_jax.store.checkpoints import Progress
from drllm_jax.tasks.prompts import Question


def lesson(question: Question) -> Lesson:
    if question.style.kind == "choices":
        return Lesson(question.prompt, question.continuations, question.gold)
    return Lesson(question.prompt, (question.target,))


def train(replicas: Replicas, lessons: Sequence[Lesson], steps: int, drop: int = 0) -> list[Sequence[Lesson]]:
    """Runs the product's own loop, with one lesson to validate on, and returns its batches."""
    spec, recipe = replicas.spec, Recipe(**config.default().gates.to_dict())
    trainer = gates.trainer_for(replicas, np.ones((spec.num_layers, 2, spec.width), np.float32), recipe)
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(trainer, "gradient", wraps=trainer.gradient) as spy,
    ):
        options = {"steps": steps, "batch_size": recipe.batch_size, "drop": drop, "seed": 0, "title": "gates"}
        trainer.fit(
            lessons, lessons[:1], routes.dense(spec.num_layers), progress=Progress(Folder(scratch), "x"), **options
        )
    return [call.args[-1] for call in spy.call_args_list]


def run(bench: Bench) -> None:
    _compare(bench, "arithmetic", "gate training, arithmetic", steps=6 * bench.scale)
    _compare(bench, "arc", "gate training, ranked ARC", steps=2 * bench.scale)


def _compare(bench: Bench, task: str, title: str, steps: int) -> None:
    lessons = list(map(lesson, inputs.questions(task, bench.data, bench.lm.tokenizer, 512, ranked=True)))
    train(bench.lm.replicas, lessons, steps)
    ours = timed(lambda: train(bench.lm.replicas, lessons, steps))
    count = sum(map(len, ours.result))
    stocks = bench.contenders(lambda stock: _peft_seconds(stock, [lessons[: 4 // len(lessons[0].replies) or 1]]))
    bench.compare(title, "examples", count, ours, stocks, lambda stock: count / _peft_seconds(stock, ours.result))


def _peft_seconds(stock: Stock, batches: Sequence[Sequence[Lesson]]) -> float:
    model: Any = peft.get_peft_model(stock.unrolled(), peft.IA3Config(task_type="CAUSAL_LM"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.Adam(trained, 1e-2)

    def step(batch: Sequence[Lesson]) -> float:
        pairs = [(one.prompt, reply) for one in batch for reply in one.replies]
        sums = logprobs(model.get_base_model(), pairs).split([len(one.replies) for one in batch])
        gold = [(own.log_softmax(0) if len(own) > 1 else own)[one.gold] for one, own in zip(batch, sums, strict=True)]
        loss = -torch.stack(gold).sum() / sum(one.weight for one in batch)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        return loss.item()

    seconds = warmed(lambda: list(map(step, batches))).seconds
    model.unload()
    return seconds
