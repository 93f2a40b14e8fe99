"""Figures as rows of text, for the terminal, the report and an export's card."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from drllm_jax.evaluate import names
from drllm_jax.evaluate.metrics import UNREADABLE, Figures

CEILING_NOTE = "* On training questions, choosing each route by the known answer. No router can do this."


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[str]]


def is_text(figures: Figures) -> bool:
    return "perplexity" in figures or figures.get("measure") == "perplexity"


def score(figures: Figures) -> str:
    if is_text(figures):
        return f"{figures['perplexity']:.2f}" if figures["perplexity"] < 1e5 else f"{figures['perplexity']:.1e}"
    return f"{figures['accuracy']:.1%}"


def change(figures: Figures, delta: float | None = None) -> str:
    """In points of accuracy, or in percent of perplexity, where a gain is negative."""
    delta = figures["delta"] if delta is None else delta
    if not is_text(figures):
        return f"{100 * delta:+z.1f}"
    return f"{-delta:+z.1%}" if delta > -9 else f"x{1 - delta:.3g}"


def interval(figures: Figures) -> str:
    return " to ".join(change(figures, end) for end in sorted(figures["delta_ci95"], reverse=is_text(figures)))


def _field(key: str, form: str = "{}") -> Callable[[Figures], str | None]:
    return lambda figures: None if figures.get(key) is None else form.format(figures[key])


_COLUMNS: dict[str, Callable[[Figures], str | None]] = {
    "n": _field("n"),
    "Accuracy": lambda figures: None if is_text(figures) else score(figures),
    "Perplexity": lambda figures: score(figures) if is_text(figures) else None,
    "Change": change,
    "95% interval": interval,
    "p": _field("mcnemar_p", "{:.2g}"),
    "Macro F1": _field("macro_f1", "{:.1%}"),
    "Fixed": _field("fixed"),
    "Broken": _field("broken"),
    "Format": _field("format_fixes"),
    "Unparsed": _field("unparsed"),
    "Cut off": _field("truncated"),
    "Timed out": _field("timed_out"),
    "Layers": _field("layer_share", "{:.1%}"),
    "Routes": _field("distinct_routes"),
    "Compute": _field("compute_share", "{:.1%}"),
    "Numbers trained": _field("trained", "{:,}"),
    "Training time": _field("training_seconds", "{:.0f} s"),
}
_SCORE = ("Accuracy", "Perplexity", "Change", "95% interval")
BRIEF = (*_SCORE, "Fixed", "Broken", "Layers")
FULL = ("n", *_SCORE, "p", "Macro F1", "Fixed", "Broken", "Layers", "Routes")
REPLIES = ("Format", "Unparsed", "Cut off", "Timed out")
TRAINING = ("Accuracy", "Perplexity", "Compute", "Numbers trained", "Training time")


def results(methods: Mapping[str, Figures], columns: tuple[str, ...] = BRIEF) -> Table:
    """A column that no method has a figure for is left out."""
    cells = {column: [_COLUMNS[column](figures) for figures in methods.values()] for column in columns}
    kept = {column: found for column, found in cells.items() if any(found)}
    rows = zip(map(names.title, methods), *kept.values(), strict=True)
    return Table(["Method", *kept], [[cell or "-" for cell in row] for row in rows])


def has_unreadable(methods: Mapping[str, Figures]) -> bool:
    return any(figures.get(key) for figures in methods.values() for key in ("format_fixes", *UNREADABLE))


def training(methods: Mapping[str, Figures]) -> Table | None:
    """What each method cost to train, if the run has trained baselines."""
    trained = {name: figures for name, figures in methods.items() if "training_seconds" in figures}
    return results(trained, TRAINING) if trained else None


def evidence(candidates: Mapping[str, Figures]) -> Table:
    rows = [
        [
            names.title(name),
            str(figures["n"]),
            change(figures),
            change(figures, figures["lower_bound"]),
            "yes" if figures["passes"] else "no",
            f"{figures['mean_layers']:.2f}",
        ]
        for name, figures in candidates.items()
    ]
    return Table(["Candidate", "Held out", "Change", "At worst", "Clear gain", "Layers run"], rows)


def curve(sweep: list[dict[str, Any]]) -> Table:
    """One row for each depth."""
    points = {(point["layers"], point["method"]): point for point in sweep if point["method"] != "dense"}
    methods = ("routed", "shortgpt", "early_exit")
    rows = [
        [f"{layers} ({point['budget']:.0%})"]
        + [score(points[layers, name]) if (layers, name) in points else score(sweep[0]) for name in methods]
        for (layers, method), point in points.items()
        if method == "routed"
    ]
    return Table(["Layers kept", *map(names.title, ("gates", *methods[1:]))], rows)


def classes(methods: Mapping[str, Figures]) -> Table:
    """Each label's recall under dense, calibrated and routed, and its precision under routed."""
    shown = [name for name in ("dense", "calibrated", "routed") if name in methods]
    recall, precision = _field("recall", "{:.1%}"), _field("precision", "{:.1%}")
    rows = [
        [
            label,
            str(own["n"]),
            *(recall(methods[name]["classes"][label]) or "-" for name in shown),
            precision(own) or "-",
        ]
        for label, own in methods["routed"]["classes"].items()
    ]
    return Table(["Label", "n", *(f"Recall, {name}" for name in shown), "Precision, routed"], rows)
