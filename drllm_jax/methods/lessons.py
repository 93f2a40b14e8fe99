"""What a gradient learns from each kind of question."""

import dataclasses
from collections.abc import Sequence

from drllm_jax import routes
from drllm_jax.errors import InputError
from drllm_jax.methods.batches import Lesson
from drllm_jax.routing.policy import Plan
from drllm_jax.store import trials
from drllm_jax.store.chunks import Store
from drllm_jax.tasks import prompts
from drllm_jax.tasks.graders import Imported, Reply, Verdict
from drllm_jax.tasks.prompts import Question


def of(store: Store, questions: Sequence[Question], most_replies: int) -> list[Lesson]:
    """Where the data holds no reply to learn, the model learns its own correct ones, to `most_replies` questions."""
    solved: list[Question] = []
    unsolved: list[Question] = []
    for question in questions:
        (solved if _has_reply(question) else unsolved).append(question)
    del unsolved[most_replies:]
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


def _has_reply(question: Question) -> bool:
    """A bare answer is none for a model that must reason. Nor is what a user's grader only checks replies against."""
    grader, example = question.style.grader, question.example
    if isinstance(grader, Imported) and not example.solution:
        try:
            return grader.grade(Reply(example.answer, "eos"), example.answer) == Verdict.CORRECT
        except InputError:  # it expects replies of another form
            return False
    return bool(question.target)
