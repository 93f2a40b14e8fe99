"""One method's figures against dense, and the table and sentences that state them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tabulate

from drllm_jax.inference.rollouts import Rollout
from drllm_jax.statistics import Paired
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question

Figures = dict[str, Any]
CEILING = "search_ceiling"
TITLES = {
    "dense": "dense",
    "routed": "routed (shipped)",
    "paper": "paper's routers",
    "value": "value routers",
    "fixed": "best fixed route",
    "shuffled": "routed, routes shuffled",
    "shortgpt": "ShortGPT",
    "early_exit": "early exit",
    CEILING: "search (ceiling*)",
}
CEILING_NOTE = "* On training questions, choosing each route by the known answer. No router can do this."
HEADERS = (
    "Method",
    "n",
    "Accuracy",
    "Change",
    "95% interval",
    "p",
    "Fixed",
    "Format",
    "Broken",
    "Unparsed",
    "Cut off",
    "Timed out",
    "Layers",
    "Routes",
)
LEGEND = (
    "p: exact McNemar test. Format: fixes where the dense reply already held the answer. "
    "Layers: mean per pass, and as a share of dense. Routes: distinct ones."
)


def compare(questions: Sequence[Question], dense: Sequence[Rollout], method: Sequence[Rollout]) -> Figures:
    paired = Paired.of((rollout.correct for rollout in dense), (rollout.correct for rollout in method))
    layers = float(np.mean([sum(rollout.route) for rollout in method]))
    same_model = all(old.route == new.route for old, new in zip(dense, method, strict=True))
    verdicts = [rollout.verdict for rollout in method]
    return {
        "n": paired.n,
        "accuracy": verdicts.count(Verdict.CORRECT) / paired.n,
        "mean_layers": layers,
        "layer_share": layers / len(dense[0].route),
        "delta": paired.delta,
        "delta_ci95": [0.0, 0.0] if same_model else list(paired.interval()),
        "mcnemar_p": paired.mcnemar_p,
        "fixed": paired.fixed,
        "broken": paired.broken,
        "format_fixes": sum(map(_is_format_fix, questions, dense, method)),
        **{kind.value: verdicts.count(kind) for kind in (Verdict.UNPARSED, Verdict.TRUNCATED, Verdict.TIMED_OUT)},
        "distinct_routes": len({rollout.route for rollout in method}),
    }


def _is_format_fix(question: Question, before: Rollout, after: Rollout) -> bool:
    grader = question.style.grader
    fixed = after.correct and not before.correct
    return bool(fixed and grader and grader.mentions(before.output or "", question.example.answer))


def interval(figures: Figures) -> str:
    return "{:+.1f} to {:+.1f}".format(*(100 * end for end in figures["delta_ci95"]))


def rows(results: dict[str, Figures]) -> list[list[str]]:
    """Cells under `HEADERS`."""
    counts = ("fixed", "format_fixes", "broken", "unparsed", "truncated", "timed_out")
    return [
        [
            TITLES[method],
            str(figures["n"]),
            f"{figures['accuracy']:.1%}",
            f"{100 * figures['delta']:+.1f}",
            interval(figures),
            f"{figures['mcnemar_p']:.2g}",
            *("-" if figures[name] is None else str(figures[name]) for name in counts),
            f"{figures['mean_layers']:.2f} ({figures['layer_share']:.1%})",
            str(figures["distinct_routes"]),
        ]
        for method, figures in results.items()
    ]


def verdict(pooled: dict[str, Figures], shipped: str) -> str:
    dense, routed = pooled["dense"], pooled["routed"]
    if shipped == "dense":
        return (
            f"Routing was not shown to help, so this run ships the dense model, which scores "
            f"{dense['accuracy']:.1%} on {dense['n']} unseen questions."
        )
    low, high = routed["delta_ci95"]
    finding = "helps" if low > 0 else "hurts" if high < 0 else "makes no clear difference"
    return (
        f"Routing {finding} on {dense['n']} unseen questions: {dense['accuracy']:.1%} dense, "
        f"{routed['accuracy']:.1%} routed ({100 * routed['delta']:+.1f} points, 95% interval {interval(routed)}), "
        f"at {routed['layer_share']:.1%} of the layers."
    )


def warnings(questions: Sequence[Question], dense: Sequence[Rollout]) -> list[str]:
    """Signs, in a sample of one task, that a search would only find luck."""
    task, n, verdicts = questions[0].task, len(dense), [rollout.verdict for rollout in dense]
    example = next((rollout.output for rollout in dense if not rollout.correct), "")
    correct, found = verdicts.count(Verdict.CORRECT), []
    unreadable = {kind: verdicts.count(kind) for kind in (Verdict.UNPARSED, Verdict.TRUNCATED)}
    if sum(unreadable.values()) > n / 2:
        found.append(
            f"{task}: of {n} dense replies, {unreadable[Verdict.UNPARSED]} were unparsed and "
            f"{unreadable[Verdict.TRUNCATED]} cut off, such as {(example or '')[:80]!r}. Gains would mostly be "
            "repairs of format; check prompt.template, prompt.grader and prompt.max_new_tokens."
        )
    chance = np.array([1 / len(q.example.choices) if q.example.choices else 0 for q in questions])
    if correct <= chance.sum() + 1.645 * np.sqrt(np.sum(chance * (1 - chance))):
        found.append(
            f"{task}: the dense model got {correct} of {n} right, which is not clearly above chance "
            f"({chance.mean():.0%}). Routes that seem to fix its answers may be luck."
        )
    return found


EVIDENCE_HEADERS = (
    "Candidate",
    "Held-out questions",
    "Change",
    "One-sided 95% bound",
    "Clear gain",
    "Layers",
)


def evidence_rows(evidence: dict[str, Figures]) -> list[list[str]]:
    return [
        [
            TITLES[name],
            str(figures["n"]),
            f"{100 * figures['delta']:+.1f}",
            f"{100 * figures['lower_bound']:+.1f}",
            "yes" if figures["passes"] else "no",
            f"{figures['mean_layers']:.2f}",
        ]
        for name, figures in evidence.items()
    ]


def table(headers: Sequence[str], cells: Sequence[Sequence[str]]) -> str:
    """Markdown, which also reads well in a terminal."""
    alignment = ["left", *["right"] * (len(headers) - 1)]
    return tabulate.tabulate(cells, headers, "github", disable_numparse=True, colalign=alignment)
