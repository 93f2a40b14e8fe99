"""DART-Math (Tong et al. 2024), by the difficulty levels of MATH (Hendrycks et al. 2021)."""

import functools

from drllm_jax.storage import digest
from drllm_jax.tasks import hub, maths, splits
from drllm_jax.tasks.graders import Maths
from drllm_jax.tasks.task import Example, Style

LEVELS = {f"dart_{level}": level for level in range(1, 6)}
_SUBJECTS = (
    "algebra",
    "counting_and_probability",
    "geometry",
    "intermediate_algebra",
    "number_theory",
    "prealgebra",
    "precalculus",
)
_BOX = "\\boxed{"
_INSTRUCTION = "{question}\nDo not explain, and show no work. Reply with the final result alone, as \\boxed{...}."
_WORKED = (
    "Problem: What is $3^2 + 4$?\nAnswer: \\boxed{13}\n\n"
    "Problem: Solve $6x = 4$.\nAnswer: \\boxed{\\frac{2}{3}}\n\n"
    "Problem: {question}\nAnswer: " + _BOX
)


def style(chat: bool) -> Style:
    if chat:
        return Style(_INSTRUCTION, Maths(), chat=True, max_new_tokens=15, reply=_BOX + "{answer}}")
    return Style(_WORKED, Maths(opened=_BOX), stop=("\n",), max_new_tokens=15, reply="{answer}}")


def load(name: str, root: str) -> dict[str, list[Example]]:
    return splits.complete(
        {
            split: [
                Example(f"{name}-{digest(question)[:10]}", question, answer)
                for question, (answer, level) in _problems(root, split).items()
                if level == str(LEVELS[name]) and answer
            ]
            for split in ("train", "test")
        },
        splits.wording,
    )


@functools.cache
def _problems(root: str, split: str) -> dict[str, tuple[str, str]]:
    """Each distinct question's answer and level."""
    if root:
        rows = hub.from_root(root, "dart_math", split).select_columns(["query", "gt_ans", "query_metadata"])
        # A copy of DART's pool repeats a question for each of its responses.
        return {
            question: (answer.strip(), str(metadata["level"]))
            for batch in rows.iter(50_000)
            for question, answer, metadata in zip(batch["query"], batch["gt_ans"], batch["query_metadata"], strict=True)
        }
    # The pool's questions and answers are MATH's, and its gigabyte of responses is of no use here.
    return {
        row["problem"]: (maths.final_answer(row["solution"]), row["level"].removeprefix("Level "))
        for subject in _SUBJECTS
        for row in hub.from_hub("EleutherAI/hendrycks_math", subject, split).to_list()
        if any(maths.boxes(row["solution"]))
    }
