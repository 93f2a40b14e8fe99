"""`report.html`: one file that needs no network."""

import base64
import importlib.resources
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

from drllm_jax import routes
from drllm_jax.evaluate import names, tables
from drllm_jax.evaluate.metrics import Figures
from drllm_jax.evaluate.testing import Outcomes
from drllm_jax.store.shipped import Selection
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import Task

_EXAMPLES = 6


def render(
    summary: Mapping[str, Any],
    results: Mapping[str, Mapping[str, Figures]],
    *,
    selection: Selection,
    tasks: Sequence[Task],
    outcomes: Outcomes,
    images: Mapping[str, bytes],
    snippet: str,
) -> str:
    source = (importlib.resources.files(__package__) / "report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    return template.render(
        summary=summary,
        results={**results, **({"all tasks": summary["pooled"]} if len(results) > 1 else {})},
        selection=selection,
        tasks=tasks,
        shown={task.name: _shortest(task, outcomes) for task in tasks},
        route=routes.describe(routes.parse(summary["route"])) if summary["route"] else None,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        examples={"Fixed": _examples(outcomes, now_correct=True), "Broken": _examples(outcomes, now_correct=False)},
        snippet=snippet,
        names=names,
        tables=tables,
    )


def _shortest(task: Task, outcomes: Outcomes) -> Question:
    own = [question for question in outcomes["dense"] if question.task == task.name]
    return min(own[:_EXAMPLES], key=lambda question: question.length)


def _examples(outcomes: Outcomes, *, now_correct: bool) -> tables.Table:
    rows = [
        [question.example.question, _gold(question), dense.output or "", routed.output or ""]
        for question, dense in outcomes["dense"].items()
        if (routed := outcomes["routed"][question]).correct == now_correct != dense.correct
    ]
    return tables.Table(["Question", "Answer", "Dense", "Routed"], rows[:_EXAMPLES])


def _gold(question: Question) -> str:
    example = question.example
    is_lettered = example.choices and question.style.kind == "generated"
    return f"{example.answer}. {example.answer_text}" if is_lettered else example.answer_text
