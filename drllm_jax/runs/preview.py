"""What a run prints before any long work: how it understood the data, and what lies ahead."""

import collections
import textwrap
from collections.abc import Sequence

import jax
from ml_collections import ConfigDict

from drllm_jax.engine.replicas import Replicas
from drllm_jax.evaluate.terminal import WIDTH
from drllm_jax.runs.forecast import Forecast, Workload
from drllm_jax.runs.run import Run
from drllm_jax.tasks.task import SPLITS, Example, Task

_MARGIN = 11
_GRADING = {
    "Exact": "must equal the answer",
    "Verbatim": "must equal the answer",
    "Maths": "must give a result that equals the answer",
    "Letter": "must give the right choice's letter",
}


def describe(run: Run, seconds: bool = True) -> str:
    """Without `seconds` nothing is timed, so the text is the same every time."""
    first = {question.task: question for question in reversed(run.train)}
    workload = Workload.of(run.train, len(run.train), len(run.validation), len(run.test))
    parts = [about_task(task, first[task.name].example, first[task.name].text) for task in run.tasks]
    return "\n\n".join([*parts, ahead(run.config, run.replicas, workload, seconds=seconds)]) + "\n"


def about_task(task: Task, example: Example, prompt: str) -> str:
    """`prompt` is the whole text that asks `example`."""
    entries = [("Task", f"{task.name}: {_kind(task)}"), *(note.split(": ", 1) for note in task.notes)]
    sizes = ", ".join(f"{len(task.splits[split])} {split}" for split in SPLITS)
    entries.append(("Questions", sizes + (f"; {task.duplicates} repeated rows dropped" if task.duplicates else "")))
    if task.conflicts:
        entries.append(("Warning", f"{task.conflicts} question(s) have rows that disagree about the answer"))
    lines = [entry(name, text) for name, text in entries]
    if not prompt:
        return "\n".join([*lines, _quoted("Passage", example.answer)])
    lines.append(_quoted("Prompt", prompt))
    if task.style.kind == "choices":
        lines.append(entry("Choices", " | ".join(example.choices)))
    gold = example.answer_text if task.style.kind == "choices" else example.answer
    lines.append(_quoted("Gold", gold))
    if example.accepted:
        lines.append(entry("Also right", " | ".join(example.accepted[:10])))
    if example.solution:
        lines.append(_quoted("Solution", example.solution))
    return "\n".join(lines)


def ahead(config: ConfigDict, replicas: Replicas, workload: Workload, *, seconds: bool = True) -> str:
    forecast, layout = Forecast(config, replicas, workload), replicas.layout
    devices = f"{jax.device_count()} x {jax.local_devices()[0].device_kind}"
    work, disk = forecast.work(), forecast.disk()
    lines = [
        entry("Model", f"{config.model.name}, {replicas.spec.num_layers} layers, {replicas.dtype.name}"),
        entry("Mesh", f"{layout.data}x{layout.model}; this run sees {devices}"),
        entry("Memory", forecast.memory()),
        entry("Disk", f"{_size(sum(disk.values()))}: " + ", ".join(f"{_size(n)} of {use}" for use, n in disk.items())),
        *(
            entry("" if index else "Work", f"{part} ({count / 1e12:.1f} TFLOP)")
            for index, (part, count) in enumerate(work)
        ),
    ]
    if seconds:
        total = _duration(sum(count for _, count in work) / forecast.operations_a_second())
        lines.append(entry("Time", f"roughly {total} on this machine, and the time to compile"))
    return "\n".join(lines)


def entry(name: str, text: str) -> str:
    return textwrap.fill(
        text, WIDTH, initial_indent=name.ljust(_MARGIN), subsequent_indent=" " * _MARGIN, break_on_hyphens=False
    )


def _quoted(name: str, text: str) -> str:
    """Every line of the text after a bar. A line that had to be broken goes on without one."""
    wrapper = textwrap.TextWrapper(WIDTH - _MARGIN, initial_indent="| ", subsequent_indent="  ")
    lines = [part for line in text.split("\n") for part in wrapper.wrap(line) or ["|"]]
    return "\n".join(("" if index else name).ljust(_MARGIN) + line for index, line in enumerate(lines))


def _kind(task: Task) -> str:
    style = task.style
    if style.grader is not None:
        grading = _GRADING.get(type(style.grader).__name__, "is judged by your grader")
        return f"a generated reply of up to {style.max_new_tokens} tokens, which {grading}"
    if style.labels:
        return f"classification into {len(style.labels)} labels: {_shares(task.splits['train'])}"
    if not style.perplexity:
        return "multiple choice, ranked by likelihood"
    return f"{'replies in prose' if task.splits['train'][0].question else 'plain text'}, measured by perplexity"


def _shares(examples: Sequence[Example]) -> str:
    counts = collections.Counter(example.answer for example in examples)
    shown = [f"{label} ({count / len(examples):.0%})" for label, count in counts.most_common(5)]
    return ", ".join(shown) + (", ..." if len(counts) > len(shown) else "")


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(round(count / 1e6), 1)} MB"


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.0f} {unit}"
    return "a minute"
