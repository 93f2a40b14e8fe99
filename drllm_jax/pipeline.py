"""The stages of a run. Each finds what earlier ones stored, so the same command resumes."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from drllm_jax import config as configuration
from drllm_jax import routes
from drllm_jax.errors import InputError
from drllm_jax.evaluate import metrics, terminal, warnings
from drllm_jax.routing.policy import Plan
from drllm_jax.runs import evaluating, exporting, preview, searching, training, workdir
from drllm_jax.runs.run import Run
from drllm_jax.store import trials
from drllm_jax.store.hosts import say

STAGES = {
    "search": searching.search,
    "train": training.train,
    "evaluate": evaluating.evaluate,
    "export": exporting.export,
}
# Training questions of each task that the dense model answers before any long work.
_SAMPLE = 32


def execute(config: ConfigDict, location: str, stages: Sequence[str] = ()) -> None:
    """Runs the named stages in their own order; by default, all that the run's methods need."""
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise InputError(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    run = Run(config, location)
    stages = stages or [stage for stage in STAGES if stage != "search" or configuration.needs_search(config)]
    metrics.is_text(run.train)
    exporting.check(run)
    with workdir.opened(run, stages):
        if "train" in stages and "search" not in stages and configuration.needs_search(config) and not run.findings:
            raise InputError(f"{run.workdir} holds no finished search; run the search stage first")
        if {"search", "train"} & set(stages):
            say(preview.describe(run))
            _try_dense(run)
        for name, stage in STAGES.items():
            if name in stages:
                stage(run)


def _try_dense(run: Run) -> None:
    """Shows a reply, and any sign that the prompt or the grader does not suit the model."""
    dense = {"dense": Plan(routes.dense(run.replicas.spec.num_layers))}
    for task in run.tasks:
        sample = [question for question in run.train if question.task == task.name][:_SAMPLE]
        replies = trials.run(run.store("routers"), sample, dense, title=f"try {task.name}", outputs=True)["dense"]
        if replies[0].output is not None:
            say(terminal.wrapped(f"Dense reply for {task.name}: {replies[0].output!r} ({replies[0].verdict})"))
        for warning in warnings.about(sample, replies):
            say(terminal.wrapped(f"warning: {warning}"))
