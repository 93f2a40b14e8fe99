"""A task as plain data, with which a program that lacks drllm_jax asks exactly as the run did."""

from collections.abc import Sequence
from typing import Any

from drllm_jax.tasks import prompts
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import Example, letter
from drllm_jax.tasks.tokenizer import Tokenizer

_QUESTION, _CHOICE = "QUESTION0MARK", "CHOICE0MARK"


def describe(questions: Sequence[Question], tokenizer: Tokenizer) -> dict[str, Any]:
    """From some of one task's questions. `prompt` and `reply` are for `str.format`.

    `prompt` is the whole text, with any chat template and solved examples, and `opening` the ids before it.
    """
    first, style = questions[0], questions[0].style
    example = Example("", _QUESTION, "", (_CHOICE,) if first.example.choices else ())
    asked = prompts.ask(first.task, example, style, tokenizer)
    plain = tokenizer.hf.encode(asked.text, add_special_tokens=False, verbose=False)
    prompt = _escaped(asked.text).replace(_QUESTION, "{question}").replace(f"{letter(0)}. {_CHOICE}", "{choices}")
    task = {"prompt": prompt, "opening": list(asked.prompt[: len(asked.prompt) - len(plain)])}
    if style.kind == "labels":
        return task | {"labels": dict(zip(style.labels, map(list, asked.continuations), strict=True))}
    if style.kind == "choices":
        return task | {"reply": _escaped(tokenizer.decode(asked.continuations[0])).replace(_CHOICE, "{choice}")}
    return task | {"stop": list(style.stop), "max_new_tokens": style.max_new_tokens}


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
