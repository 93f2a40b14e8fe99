"""Signs that a run's figures will not mean what they seem to."""

from collections.abc import Sequence

from drllm_jax.engine.rollouts import Rollout
from drllm_jax.evaluate import metrics
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question


def about(questions: Sequence[Question], dense: Sequence[Rollout], *, chance: bool = True) -> list[str]:
    """From the dense model's replies, task by task. Its being at chance is no worry once a policy does better."""
    found = []
    for task in dict.fromkeys(question.task for question in questions):
        rows = [row for row, question in enumerate(questions) if question.task == task]
        asked, replies = [questions[row] for row in rows], [dense[row] for row in rows]
        found += [f"{task}: {text}" for text in (_format(replies), chance and _chance(asked, replies)) if text]
    return found


def _format(dense: Sequence[Rollout]) -> str | None:
    verdicts = [rollout.verdict for rollout in dense]
    unparsed, cut_off = verdicts.count(Verdict.UNPARSED), verdicts.count(Verdict.TRUNCATED)
    if unparsed + cut_off <= len(dense) / 2:
        return None
    example = next(rollout.output or "" for rollout in dense if rollout.verdict in metrics.UNREADABLE)
    return (
        f"of {len(dense)} dense replies, {unparsed} were unparsed and {cut_off} cut off, such as {example[:80]!r}. "
        "Gains would mostly be repairs of format; check prompt.template, prompt.grader and prompt.max_new_tokens."
    )


def _chance(questions: Sequence[Question], dense: Sequence[Rollout]) -> str | None:
    if (chance := metrics.at_chance(questions, dense)) is None:
        return None
    return (
        f"the dense model got {sum(rollout.correct for rollout in dense)} of {len(dense)} right, which is not clearly "
        f"above chance ({chance:.0%}). It has yet to learn the task, or the prompt and the answers do not fit."
    )
