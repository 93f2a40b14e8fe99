"""What a gradient learns from each kind of question."""

import dataclasses
from collections.abc import Sequence

from drllm_jax import routes
from drllm_jax.methods.batches import Lesson
from drllm_jax.routing.policy import Plan
from drllm_jax.store import trials
from drllm_jax.store.chunks import Store
from drllm_jax.tasks import prompts
from drllm_jax.tasks.prompts import Question


def of(store: Store, questions: Sequence[Question], most_replies: int) -> list[Lesson]:
    """A model that must reason is never taught a bare answer. Without a solution it learns its own correct replies,
    to up to `most_replies` questions."""
    unsolved = [question for question in questions if not question.target][:most_replies]
    solved = [question for question in questions if question.target]
    if unsolved:
        dense = {"dense": Plan(routes.dense(store.replicas.spec.num_layers))}
        replies = trials.run(store, unsolved, dense, title="own replies", outputs=True)["dense"]
        for question, reply in zip(unsolved, replies, strict=True):
            if reply.correct and reply.output:
                example = dataclasses.replace(question.example, solution=reply.output.strip())
                solved.append(prompts.ask(question.task, example, question.style, store.replicas.tokenizer))
    return [
        Lesson(question.prompt, question.continuations, question.gold)
        if question.style.kind == "choices"
        else Lesson(question.prompt, (question.target,))
        for question in solved
        if question.target
    ]
