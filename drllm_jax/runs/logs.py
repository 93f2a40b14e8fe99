"""The training curves of gates and of the paper's routers, as text, JSON lines and TensorBoard events."""

import pathlib
import tempfile
from typing import Any

from drllm_jax.storage import Folder

_EVENTS = "events.out.tfevents."


def describe(notes: dict[str, Any]) -> str:
    if not notes["labels"]:
        return "Paper's routers: the search found no correct route to learn from, so they always execute."
    text = f"Paper's routers: {notes['labels']} labels, of which {notes['fix_share']:.0%} correct an error."
    if not notes["validation_labels"]:
        return text
    scores = ", ".join(f"{name} {score:.2f}" for name, score in notes["f1"].items())
    always = notes["always_execute_f1"]["macro"]
    count = notes["validation_labels"]
    return f"{text} F1 on {count} validation labels: {scores} (always execute: macro {always:.2f})."


def write(folder: Folder, notes: dict[str, dict[str, Any]]) -> None:
    """`notes` are each candidate's. The shallowest gates come last, and their curve holds the whole way there."""
    from tensorboardX import SummaryWriter

    curves = {name.partition("_")[0]: own.get("history", []) for name, own in notes.items()}
    curves = {name: curve for name, curve in curves.items() if name in ("gates", "paper")}
    for name in folder.names():
        if name.startswith(_EVENTS):
            folder.remove(name)
    folder.write_lines("history.jsonl", ({"method": name} | entry for name, curve in curves.items() for entry in curve))
    with tempfile.TemporaryDirectory() as scratch:
        with SummaryWriter(scratch) as writer:
            for entry in curves.get("paper", ()):
                writer.add_scalar("loss", entry["loss"], entry["epoch"])
                for name, score in entry["f1"].items():
                    writer.add_scalar(f"f1/{name}", score, entry["epoch"])
            for entry in curves.get("gates", ()):
                for name in ("loss", "validation_loss", "layers"):
                    writer.add_scalar(f"gates{entry['profile']}/{name}", entry[name], entry["step"])
        folder.upload(pathlib.Path(scratch))
