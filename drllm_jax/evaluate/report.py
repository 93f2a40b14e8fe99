"""`report.html`: one file that needs no network."""

import base64
import importlib.resources
import io
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from drllm_jax import routes
from drllm_jax.evaluate import metrics
from drllm_jax.evaluate.shipped import NAMES, Selection
from drllm_jax.evaluate.testing import Outcomes
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import LETTERS

_EXAMPLES = 6
_COLOURS = {"dense": "#222222", "routed": "#0072b2", "shortgpt": "#e69f00", "early_exit": "#999999"}


def plots(summary: dict[str, Any], test: Sequence[Question], outcomes: Outcomes) -> dict[str, bytes]:
    """PNG images by name."""
    drawn = {
        "depth": _depth(summary["budget_sweep"]) if summary["budget_sweep"] else None,
        "layers": _layers(test, outcomes, "routed" if summary["shipped"] != "dense" else "value"),
        "training": _training(summary["paper"]) if summary["paper"]["labels"] else None,
    }
    images = {}
    for name, figure in drawn.items():
        if figure:
            figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
            images[name] = buffer.getvalue()
    return images


def render(
    summary: dict[str, Any],
    results: dict[str, dict[str, metrics.Figures]],
    selection: Selection,
    images: dict[str, bytes],
    test: Sequence[Question],
    outcomes: Outcomes,
) -> str:
    tables = results | ({"all tasks": summary["pooled"]} if len(results) > 1 else {})
    source = (importlib.resources.files(__package__) / "report.html").read_text("utf-8")
    return jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined).render(
        summary=summary,
        selection=selection,
        names=NAMES,
        metrics=metrics,
        tables={task: metrics.rows(figures) for task, figures in tables.items()},
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
        examples={"Fixed": _examples(test, outcomes, True), "Broken": _examples(test, outcomes, False)},
    )


def _examples(test: Sequence[Question], outcomes: Outcomes, now_correct: bool) -> list[list[Any]]:
    return [
        [
            example.question,
            f"{example.answer}. {example.choices[LETTERS.index(example.answer)]}"
            if example.choices
            else example.answer,
            dense.output,
            routed.output,
            routes.describe(routed.route),
        ]
        for example, dense, routed in zip((q.example for q in test), outcomes["dense"], outcomes["routed"], strict=True)
        if routed.correct == now_correct != dense.correct
    ][:_EXAMPLES]


def _depth(sweep: list[dict[str, Any]]) -> Figure:
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for method, colour in _COLOURS.items():
        points = sorted((point for point in sweep if point["method"] == method), key=lambda p: p["layer_share"])
        depth, accuracy = (100 * np.array([point[key] for point in points]) for key in ("layer_share", "accuracy"))
        spread = [50 * (point["delta_ci95"][1] - point["delta_ci95"][0]) for point in points]
        label = "routed to a budget" if method == "routed" else metrics.TITLES[method]
        axes.errorbar(depth, accuracy, spread, marker="o", capsize=3, color=colour, label=label)
    axes.axhline(100 * sweep[0]["accuracy"], color=_COLOURS["dense"], linewidth=0.6, linestyle=":")
    axes.set(xlabel="Layers run (% of dense)", ylabel="Accuracy (%)", title=f"{sweep[0]['n']} test questions")
    figure.legend(loc="outside right center", frameon=False)
    return figure


def _layers(test: Sequence[Question], outcomes: Outcomes, method: str) -> Figure:
    tasks = list(dict.fromkeys(question.task for question in test))
    counts = np.array([rollout.route for rollout in outcomes[method]])
    figure = Figure((9, 2.2 + 0.5 * len(tasks)), layout="constrained")
    figure.suptitle(f"Edits by layer: {metrics.TITLES[method]}")
    for axes, count, colours in zip(
        figure.subplots(2), (routes.SKIP, routes.REPEAT), ("Blues", "Oranges"), strict=True
    ):
        shares = 100 * np.array([(counts[[q.task == task for q in test]] == count).mean(0) for task in tasks])
        image = axes.imshow(shares, cmap=colours, aspect="auto", vmin=0, vmax=max(shares.max(), 1))
        axes.set_yticks(range(len(tasks)), tasks)
        axes.set_xticks(range(0, counts.shape[1], max(counts.shape[1] // 15, 1)))
        figure.colorbar(image, label=f"{routes.ACTIONS[count]} (%)", aspect=6)
    axes.set_xlabel("Layer")
    return figure


def _training(notes: dict[str, Any]) -> Figure:
    history, figure = notes["history"], Figure((9, 3), layout="constrained")
    epochs = [entry["epoch"] for entry in history]
    loss, f1 = figure.subplots(1, 2)
    loss.plot(epochs, [entry["loss"] for entry in history])
    loss.set(xlabel="Epoch", ylabel="Training loss")
    for name in notes["f1"]:
        f1.plot(epochs, [entry["f1"][name] for entry in history], label=name)
    f1.axhline(notes["always_execute_f1"]["macro"], color="black", linestyle=":", label="macro, always execute")
    f1.set(xlabel="Epoch", ylabel="F1 on validation labels", ylim=(-0.02, 1.02))
    figure.legend(loc="outside right center", frameon=False)
    return figure
