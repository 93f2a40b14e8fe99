"""The report's figures."""

import collections
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from drllm_jax import routes
from drllm_jax.evaluate import names, tables
from drllm_jax.evaluate.testing import Plans
from drllm_jax.routing.policy import Plan

NAMES = ("layers", "depth", "gates", "training")
_BLUE, _ORANGE, _GREY = "#0072b2", "#d97f00", "#8c8c8c"
_WIDTH = 6.0  # inches; any wider, and the labels could not be read on a phone


def draw(summary: Mapping[str, Any], shipped: Plans) -> dict[str, bytes]:
    """PNG images, under those of `NAMES` that the run has something to show for."""
    gates, paper = summary["gates"] or {}, summary["paper"] or {}
    figures = {
        "layers": _policy(shipped) if summary["shipped"] != "dense" else None,
        "depth": _depth(summary["budget_sweep"]) if summary["budget_sweep"] else None,
        "gates": _gate_training(gates["history"]) if gates.get("history") else None,
        "training": _router_training(paper) if paper.get("labels") else None,
    }
    images = {}
    for name, figure in figures.items():
        if figure:
            figure.savefig(buffer := io.BytesIO(), format="png", dpi=150)
            images[name] = buffer.getvalue()
    return images


def _figure(height: float) -> Figure:
    return Figure((_WIDTH, height), layout="constrained")


def _policy(shipped: Plans) -> Figure:
    by_task = collections.defaultdict[str, list[Plan]](list)
    for question, plan in shipped.items():
        by_task[question.task].append(plan)
    figure = _figure(0.7 + 2.3 * len(by_task))
    panels = figure.subplots(len(by_task), squeeze=False)[:, 0]
    for axes, (task, plans) in zip(panels, by_task.items(), strict=True):
        gated = collections.Counter(plan for plan in plans if plan.gates_identity)
        if len({sum(plan.route) for plan in gated}) == 1:
            _gates(axes, gated.most_common(1)[0][0])
        else:
            _edits(axes, np.array([plan.route for plan in plans]))
        axes.set(xlabel="Layer", xlim=(-0.5, len(plans[0].route) - 0.5), title=task if len(by_task) > 1 else "")
        axes.xaxis.set_major_locator(MaxNLocator(16, integer=True))
    _legend(figure)
    return figure


def _gates(axes: Any, plan: Plan) -> None:
    route = np.array(plan.route)
    kept = np.flatnonzero(route)
    for sublayer, (label, colour, shift) in enumerate((("attention", _BLUE, -0.17), ("MLP", _ORANGE, 0.17))):
        low, middle, high = np.quantile(plan.scales[kept, sublayer], [0.1, 0.5, 0.9], axis=-1)
        axes.errorbar(kept + shift, middle, [middle - low, high - middle], fmt="o", ms=3, color=colour, label=label)
    for layer in routes.edits(plan.route):
        label, colour = ("skipped", "#dcdcdc") if route[layer] == routes.SKIP else ("repeated", "#ffe9b8")
        axes.axvspan(layer - 0.46, layer + 0.46, color=colour, linewidth=0, zorder=0, label=label)
    axes.axhline(1, color="black", linewidth=0.6, linestyle=":")
    axes.set(ylabel="Gate (dense is 1)")


def _edits(axes: Any, counts: np.ndarray) -> None:
    layers = np.arange(counts.shape[1])
    skipped, repeated = (100 * np.mean(counts == count, axis=0) for count in (routes.SKIP, routes.REPEAT))
    axes.bar(layers, skipped, color=_GREY, label="skipped")
    axes.bar(layers, repeated, bottom=skipped, color=_ORANGE, label="repeated")
    axes.set(ylabel="Test prompts (%)", ylim=(0, None))


def _depth(sweep: list[dict[str, Any]]) -> Figure:
    figure, dense, is_text = _figure(3.6), sweep[0], tables.is_text(sweep[0])
    axes, key, scale = figure.subplots(), *(("perplexity", 1) if is_text else ("accuracy", 100))
    for method, colour in (("routed", _BLUE), ("shortgpt", _ORANGE), ("early_exit", _GREY)):
        # Dropping nothing, both kinds of pruning are the dense model.
        points = [dense] * (method != "routed") + [point for point in sweep if point["method"] == method]
        depths = [100 * point["layer_share"] for point in points]
        label = names.title("gates" if method == "routed" else method)
        axes.plot(depths, [scale * point[key] for point in points], "o-", ms=4, color=colour, label=label)
        ends = np.array([point["delta_ci95"] for point in points]).T
        band = dense[key] * (1 - ends) if is_text else 100 * np.clip(dense[key] + ends, 0, 1)
        axes.fill_between(depths, *band, color=colour, alpha=0.15, linewidth=0)
    axes.axhline(scale * dense[key], color="black", linewidth=0.8, linestyle=":", label="dense")
    axes.set(xlabel="Layers run (% of dense)", ylabel="Perplexity (lower is better)" if is_text else "Accuracy (%)")
    if is_text:
        axes.set_yscale("log")
        axes.yaxis.set(major_formatter=LogFormatter(), minor_formatter=LogFormatter())
    _legend(figure)
    return figure


def _gate_training(history: list[dict[str, Any]]) -> Figure:
    """One panel for each set of gates."""
    profiles = sorted({entry["profile"] for entry in history})
    figure = _figure(0.7 + 2.3 * len(profiles))
    for axes, profile in zip(figure.subplots(len(profiles), squeeze=False)[:, 0], profiles, strict=True):
        steps, loss, validation_loss, layers = (
            [entry[key] for entry in history if entry["profile"] == profile]
            for key in ("step", "loss", "validation_loss", "layers")
        )
        axes.plot(steps, loss, color=_BLUE, label="training")
        axes.plot(steps, validation_loss, "o-", ms=3, color=_ORANGE, label="validation")
        axes.set(xlabel="Step", ylabel="Loss")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if len(set(layers)) > 1:
            kept = axes.twinx()
            kept.plot(steps, layers, color=_GREY, linewidth=1, linestyle="--", label="layers kept")
            kept.set(ylabel="Layers kept", ylim=(0, None))
            kept.yaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure)
    return figure


def _router_training(notes: Mapping[str, Any]) -> Figure:
    history, figure = notes["history"], _figure(3.2)
    epochs = [entry["epoch"] for entry in history]
    loss, f1 = figure.subplots(1, 2)
    loss.plot(epochs, [entry["loss"] for entry in history], color="black")
    loss.set(xlabel="Epoch", ylabel="Training loss")
    for name in notes["f1"]:
        f1.plot(epochs, [entry["f1"][name] for entry in history], label=name)
    f1.axhline(notes["always_execute_f1"]["macro"], color="black", linestyle=":", label="macro, always execute")
    f1.set(xlabel="Epoch", ylabel="F1 on validation labels", ylim=(-0.02, 1.02))
    _legend(figure)
    return figure


def _legend(figure: Figure) -> None:
    """One for all of a figure's axes, which names each thing once."""
    found = {
        label: handle for axes in figure.axes for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(found.values(), found, loc="outside upper center", ncols=4, frameon=False)
