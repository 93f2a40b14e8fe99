"""Tables and the verdict as plain text, within 100 columns."""

import textwrap
from collections.abc import Mapping
from typing import Any

import tabulate

from drllm_jax.evaluate import names, tables
from drllm_jax.evaluate.metrics import Figures

WIDTH = 100


def markdown(table: tables.Table) -> str:
    """It also reads well in a terminal."""
    alignment = ["left", *["right"] * (len(table.headers) - 1)]
    return tabulate.tabulate(table.rows, table.headers, "github", disable_numparse=True, colalign=alignment)


def wrapped(text: str, indent: str = "") -> str:
    """Flags and paths stay whole."""
    return textwrap.fill(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def evidence_table(evidence: Mapping[str, Figures]) -> str:
    return markdown(tables.evidence(evidence))


def results_table(methods: Mapping[str, Figures]) -> str:
    return markdown(tables.results(methods))


def render(summary: Mapping[str, Any], results: Mapping[str, Mapping[str, Figures]], report: str) -> str:
    """The verdict comes last, where a terminal leaves it in view."""
    parts = []
    for task, methods in results.items():
        unit = "passages" if tables.is_text(methods["dense"]) else "questions"
        parts.append(f"{task}: {methods['dense']['n']} test {unit}\n{results_table(methods)}")
    if names.CEILING in summary["pooled"]:
        parts[-1] += f"\n{tables.CEILING_NOTE}"
    if trained := tables.training(summary["pooled"]):
        parts.append(markdown(trained))
    if sweep := summary["budget_sweep"]:
        parts.append(f"By depth, on {sweep[0]['n']} of them\n{markdown(tables.curve(sweep))}")
    parts += [wrapped(f"warning: {warning}") for warning in summary["warnings"]]
    steps = [wrapped(step["why"], "  ") + (f"\n    {step['run']}" if step["run"] else "") for step in summary["next"]]
    parts += [
        f"Did it help? {summary['headline']}\n{wrapped(summary['verdict'], '  ')}",
        f"What does it cost?\n{wrapped(summary['cost'], '  ')}",
        "What next?\n" + "\n".join(steps),
        f"Report: {report}",
    ]
    return "\n" + "\n\n".join(parts)
