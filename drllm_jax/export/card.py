"""An export's model card. Whatever figure it gives is one of the folder that it lies in."""

import html
import json
import pathlib
import textwrap
from collections.abc import Mapping
from typing import Any

from drllm_jax import routes
from drllm_jax.evaluate import metrics, names, tables, terminal
from drllm_jax.export.snippets import snippet
from drllm_jax.routing.policy import Plan

_CREDIT = "Made with drllm_jax, after Heakl et al. (arXiv 2510.12773). The base model's licence applies."


def write(
    notes: Mapping[str, Any], model: Mapping[str, str], kind: str, *, plan: Plan | None, reason: str, results: str
) -> str:
    """`notes` are the manifest's, and `plan` is that of a stock export."""
    on_hub = bool(model["revision"])
    name = model["name"] if on_hub else pathlib.Path(model["name"]).name
    metadata = ["library_name: transformers", "tags: [drllm]", *[f"base_model: {json.dumps(name)}"] * on_hub]
    sections = [
        "---\n" + "\n".join(metadata) + "\n---",
        f"# {html.escape(name)} with Dr.LLM layer routing",
        f"{_CREDIT} {reason}".strip(),
        *([_stock(plan)] if plan else []),
        f"## Use\n\n{_code(snippet('.', kind, notes['prompts']))}",
        'Run it in this folder, or replace `"."` with the folder\'s path or hub name.',
        f"## Results\n\n{results}",
        "## Prompts\n\nThe run asked its questions like this. `drllm.json` holds the same for programs.",
        *(_task(task, asked) for task, asked in notes["tasks"].items()),
    ]
    return "\n\n".join(sections) + "\n"


def results(summary: Mapping[str, Any] | None, in_float32: metrics.Figures | None, dtype: str) -> str:
    """`summary` is the run's, in `dtype`, if it holds for this folder. `in_float32` was measured for the folder."""
    parts = []
    if in_float32:
        measure, unit = ("a perplexity", "passages") if tables.is_text(in_float32) else ("an accuracy", "questions")
        parts.append(
            f"In float32, as loaded above, this folder has {measure} of {tables.score(in_float32)} on the run's "
            f"{in_float32['n']} test {unit}."
        )
        if summary:
            parts[0] += f" The run below computed in {dtype}, and measured {tables.score(summary['pooled']['routed'])}."
    elif summary and dtype != "float32":
        parts.append(f"The run computed in {dtype}. Float32 did not fit its devices, and can differ in close cases.")
    if summary:
        parts += [summary["verdict"], terminal.results_table(summary["pooled"])]
        parts += [f"\\{tables.CEILING_NOTE}"] * (names.CEILING in summary["pooled"])
    return "\n\n".join(parts) or "This folder's model was not evaluated on the run's test questions."


def _stock(plan: Plan) -> str:
    gates = "learned gates and " * (plan.scales is not None)
    return (
        f"A stock model of {sum(plan.route)} layers, with {gates}the route `{routes.to_digits(plan.route)}` "
        f"({routes.describe(plan.route)}) built in. It has no fallback, so it is for its task alone."
    )


def _task(name: str, asked: Mapping[str, Any]) -> str:
    prompt = asked["prompt"].format(question="{question}", choices="{choices}")
    labels = f"\n\nIts labels:\n\n{_code(', '.join(asked['labels']))}" if "labels" in asked else ""
    return f"### {html.escape(name)}\n\n{_code(prompt)}{labels}"


def _code(text: str) -> str:
    """Indented, which unlike a fence no text can break out of."""
    return textwrap.indent(text.rstrip("\n"), "    ")
