"""What stored work depends on: its questions, and the code that made it."""

import ast
import functools
import pathlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from drllm_jax.storage import digest
from drllm_jax.tasks.prompts import Question


def posed(question: Question) -> list[Any]:
    """What is asked, and what counts as right. Stored identities hold it, so a change needs a migration."""
    style, example = question.style, question.example
    grading = [type(style.grader).__name__, style.stop, style.max_new_tokens, example.answer, example.accepted]
    return [question.task, example.id, question.prompt, question.continuations, *grading]


def describe(question: Question) -> list[Any]:
    """All that work on a question depends on, beside the model."""
    grader = question.style.grader
    return [*posed(question), question.target, question.options, question.identity, grader and grader.identity]


def graders(questions: Iterable[Question]) -> list[str]:
    styles = {question.task: question.style for question in questions}
    return sorted(style.grader.identity for style in styles.values() if style.grader)


def code_digest(*modules: ModuleType) -> str:
    """Of modules, or of whole packages. Comments, docstrings and layout do not count."""
    return digest([_syntax(str(module.__file__)) for module in modules])


@functools.cache
def _syntax(file: str) -> str:
    path = pathlib.Path(file)
    files = sorted(path.parent.rglob("[!.]*.py")) if path.name == "__init__.py" else [path]
    return digest([ast.unparse(_WithoutDocstrings().visit(ast.parse(one.read_bytes()))) for one in files])


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
