"""The AI2 Reasoning Challenge (Clark et al. 2018), lettered or ranked by likelihood."""

from drllm_jax.tasks import hub, splits
from drllm_jax.tasks.graders import Letter
from drllm_jax.tasks.task import LETTERS, SPLITS, Example, Style

SUBSETS = {"arc_easy": "ARC-Easy", "arc_challenge": "ARC-Challenge"}
RANKED = Style("Question: {question}\nAnswer:", grader=None)


def lettered(chat: bool) -> Style:
    if chat:
        template = "{question}\n{choices}\nReply with the letter of the right option alone."
        return Style(template, Letter(anywhere=False), chat=True, max_new_tokens=10)
    return Style("Question: {question}\n{choices}\nAnswer:", Letter(anywhere=False), max_new_tokens=2)


def load(name: str, root: str) -> dict[str, list[Example]]:
    subset, given = SUBSETS[name], {}
    for split in SPLITS:
        rows = (
            hub.from_root(root, f"ai2_arc/{subset}", split) if root else hub.from_hub("allenai/ai2_arc", subset, split)
        )
        given[split] = [
            # Some rows label their choices 1-4.
            Example(
                f"{name}-{split}-{row['id']}",
                row["question"],
                LETTERS[row["choices"]["label"].index(row["answerKey"])],
                tuple(row["choices"]["text"]),
            )
            for row in rows.to_list()
        ]
    return given | {"train": splits.shuffled(given["train"])}
