"""Signs that a run's figures will not mean what they seem to."""

from collections.abc import Sequence

from drllm_jax.engine.rollouts import Rollout
from drllm_jax.evaluate import metrics
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question


def about(questions: Sequence[Question], dense: Sequence[Rollout]) -> list[str]:
    """From the dense model's replies, task by task."""
    found = []
    for task in dict.fromkeys(question.task for question in questions):
        rows = [row for row, question in enumerate(questions) if question.task == task]
        found += _about_task([questions[row] for row in rows], [dense[row] for row in rows])
    return found


def _about_task(questions: Sequence[Question], dense: Sequence[Rollout]) -> list[str]:
    task, n, verdicts, found = questions[0].task, len(dense), [rollout.verdict for rollout in dense], []
    unparsed, cut_off = verdicts.count(Verdict.UNPARSED), verdicts.count(Verdict.TRUNCATED)
    if unparsed + cut_off > n / 2:
        example = next(rollout.output or "" for rollout in dense if rollout.verdict in metrics.UNREADABLE)
        found.append(
            f"{task}: of {n} dense replies, {unparsed} were unparsed and {cut_off} cut off, such as "
            f"{example[:80]!r}. Gains would mostly be repairs of format; check prompt.template, prompt.grader and "
            "prompt.max_new_tokens."
        )
    if (chance := metrics.at_chance(questions, dense)) is not None:
        found.append(
            f"{task}: the dense model got {verdicts.count(Verdict.CORRECT)} of {n} right, which is not clearly above "
            f"chance ({chance:.0%}). It has yet to learn the task, or the prompt and the answers do not fit."
        )
    return found
