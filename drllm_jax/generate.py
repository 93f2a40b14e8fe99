"""Tries a run on your own prompts, and shows each routed answer beside the dense one.

python -m drllm_jax.generate --workdir=DIR [--raw] ["QUESTION" ...]

Without questions, it reads one from each line of standard input.
"""

import dataclasses
import sys
from collections.abc import Sequence

from absl import app, flags

from drllm_jax import routes
from drllm_jax.errors import InputError, plain_errors
from drllm_jax.evaluate.shipped import Selection
from drllm_jax.lm import RoutedLM
from drllm_jax.storage import Folder
from drllm_jax.tasks import prompts
from drllm_jax.tasks.graders import Grader
from drllm_jax.tasks.task import Example, Style

_DEFAULT_TOKENS = 32


def show(lm: RoutedLM, style: Style, question: str, choices: Sequence[str]) -> str:
    prompt = prompts.render(Example("", question, "", tuple(choices)), style, lm.tokenizer)
    both = [*lm.route([prompt]), routes.dense(lm.num_layers)]
    if choices and style.grader is None:
        asked = prompts.ask("", Example("", question, "", tuple(choices)), style, lm.tokenizer)
        scores = (
            lm.score([asked.prompt] * len(choices), asked.continuations, [route] * len(choices)) for route in both
        )
        answers = [choices[found.index(max(found))] for found in scores]
    else:
        replies = lm.generate([prompt] * 2, style.max_new_tokens or _DEFAULT_TOKENS, both, stop=style.stop)
        answers = [reply.text for reply in replies]
    return (
        f"prompt  {prompt!r}\nrouted  {answers[0]!r}\ndense   {answers[1]!r}\n"
        f"route   {routes.to_digits(both[0])} ({routes.describe(both[0])})\n"
    )


def _style(selection: Selection, task: str | None, raw: bool) -> Style:
    if raw:
        return Style("{question}", grader=None)
    if (saved := selection.prompts.get(task or next(iter(selection.prompts)))) is None:
        raise InputError(f"--task must be one of {', '.join(selection.prompts)}")
    # Nothing is graded here; a grader only says that replies are generated and not ranked.
    return dataclasses.replace(Style(**saved), grader=saved["grader"] and Grader(), stop=tuple(saved["stop"]))


def _main(argv: Sequence[str]) -> None:
    options = flags.FLAGS
    with plain_errors():
        style = _style(Selection.read(Folder(options.workdir)), options.task, options.raw)
        if options.max_new_tokens:
            style = dataclasses.replace(style, max_new_tokens=options.max_new_tokens)
        lm = RoutedLM.from_run(options.workdir, dtype=options.dtype, routers=options.routers)
        if not argv[1:] and sys.stdin.isatty():
            print("Type a question on each line. Ctrl-D ends.", file=sys.stderr)
        for question in argv[1:] or filter(None, map(str.strip, sys.stdin)):
            print(show(lm, style, question, options.choice), flush=True)


if __name__ == "__main__":
    flags.DEFINE_string("workdir", None, "A trained run.", required=True)
    flags.DEFINE_string("task", None, "Whose prompt to put the question in. Default: the run's first.")
    flags.DEFINE_bool("raw", False, "Use the text as the whole prompt.")
    flags.DEFINE_multi_string("choice", [], "An option of a multiple-choice question; repeat the flag.")
    flags.DEFINE_integer("max_new_tokens", None, "Default: the task's.", lower_bound=1)
    flags.DEFINE_string("routers", "routed", "routed, paper, value or fixed.")
    flags.DEFINE_string("dtype", None, "auto, bfloat16 or float32. Default: the run's.")
    app.run(_main)
