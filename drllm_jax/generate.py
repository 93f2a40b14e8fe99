"""Tries a run or an export on your own questions, and shows each routed answer beside the dense one.

python -m drllm_jax.generate (--workdir=DIR | --model=EXPORT) [--raw] ["QUESTION" ...]

Without questions, it reads one from each line of standard input.
"""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Sequence

from absl import app, flags

from drllm_jax import routes
from drllm_jax.errors import InputError, plain_errors
from drllm_jax.lm import RoutedLM
from drllm_jax.routing.policy import Plan
from drllm_jax.tasks import prompts
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import Example, Style

_DEFAULT_TOKENS = 32
_RAW = Style("{question}", grader=None)


def show(lm: RoutedLM, style: Style, text: str, choices: Sequence[str] = (), *, stream: bool = False) -> Iterator[str]:
    """What to print, piece by piece. A streamed reply comes as it is written, and so without quotes."""
    question = prompts.ask("", Example("", text, "", tuple(choices)), style, lm.tokenizer)
    (plan,) = lm.plans([question.prompt])
    yield f"prompt  {question.text!r}\n"
    # An unrolled export has no policy, and no dense model beside it.
    both = {"routed": plan, "dense": Plan(routes.dense(lm.num_layers))} if lm.policy else {"answer": plan}
    for name, one in both.items():
        yield f"{name:8}"
        answer = _answer(lm, question, one)
        yield from answer if stream else [repr("".join(answer))]
        yield "\n"
    if lm.policy:
        edits = routes.describe(plan.route) if routes.edits(plan.route) or not plan.gates_identity else "every layer"
        yield f"route   {routes.to_digits(plan.route)} ({edits}{', with gates' * bool(plan.gates_identity)})\n"


def _answer(lm: RoutedLM, question: Question, plan: Plan) -> Iterable[str]:
    style = question.style
    if style.kind in ("labels", "choices") and question.options:
        return lm.likeliest([question], [plan])
    limit = style.max_new_tokens or _DEFAULT_TOKENS
    return lm.stream(question.prompt, limit, plan, stop=style.stop, after_text=True)


def _open(options: flags.FlagValues) -> RoutedLM:
    if bool(options.workdir) == bool(options.model):
        raise InputError("give either --workdir=RUN or --model=EXPORT")
    if options.workdir:
        return RoutedLM.from_run(options.workdir, dtype=options.dtype, routers=options.routers, base=options.base)
    if options["routers"].present:
        raise InputError("--routers picks among a run's candidates, so it needs --workdir")
    return RoutedLM.from_pretrained(options.model, dtype=options.dtype or "auto", base=options.base)


def run(options: flags.FlagValues, questions: Sequence[str]) -> None:
    lm = _open(options)
    style = _RAW if options.raw or not (lm.prompts or options.task) else lm.style(options.task)
    if options.choice and style.kind == "labels":
        raise InputError("this task ranks its own labels, so it takes no --choice")
    if options.max_new_tokens:
        style = dataclasses.replace(style, max_new_tokens=options.max_new_tokens)
    if not questions and sys.stdin.isatty():
        print("Type a question on each line. Ctrl-D ends.", file=sys.stderr)
    stream = sys.stdout.isatty() if options.stream is None else options.stream
    for question in questions or filter(None, map(str.strip, sys.stdin)):
        for piece in show(lm, style, question, options.choice, stream=stream):
            print(piece, end="", flush=True)
        print(flush=True)


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "A trained run.", values)
    flags.DEFINE_string("model", None, "An export or a stock model, instead of a run.", values)
    flags.DEFINE_string("base", None, "Where the base model is now, if it has moved.", values)
    flags.DEFINE_string("task", None, "Whose prompt to put the question in. Default: the run's first.", values)
    flags.DEFINE_bool("raw", False, "Use the text as the whole prompt.", values)
    flags.DEFINE_bool("stream", None, "Print replies as they are written. Default: in a terminal.", values)
    flags.DEFINE_multi_string("choice", [], "An option of a multiple-choice question; repeat the flag.", values)
    flags.DEFINE_integer("max_new_tokens", None, "Default: the task's.", lower_bound=1, flag_values=values)
    flags.DEFINE_string(
        "routers", "routed", "What the run ships, or a candidate that it fitted, such as gates.", values
    )
    flags.DEFINE_string("dtype", None, "auto, bfloat16 or float32. Default: the run's.", values)


def _main(argv: Sequence[str]) -> None:
    with plain_errors():
        run(flags.FLAGS, argv[1:])


if __name__ == "__main__":
    define_flags(flags.FLAGS)
    app.run(_main)
