"""The export stage."""

import os
import pathlib
from typing import Any

from drllm_jax import routes
from drllm_jax.engine.replicas import Replicas
from drllm_jax.errors import InputError
from drllm_jax.evaluate import metrics
from drllm_jax.export import asking, card, manifest
from drllm_jax.export import folder as exports
from drllm_jax.export import tokenizer as tokenizers
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.runs.run import Run
from drllm_jax.storage import DamagedError, Folder
from drllm_jax.store import hosts, trials
from drllm_jax.store.chunks import Store
from drllm_jax.store.shipped import Selection

_SUMMARY = "eval/summary.json"


def check(run: Run) -> None:
    """Refuses what would otherwise fail only after all the work."""
    if run.config.export.route and run.config.export.format != "unrolled":
        raise InputError("export.route is the route of a stock model, so it needs export.format=unrolled")
    manifest.check(_folder(run), tokenizers.copied(run.replicas.source))


def discard(run: Run) -> None:
    """Removes the export of a selection that is being replaced."""
    if hosts.is_leader():
        manifest.remove(_folder(run), tokenizers.copied(run.replicas.source))


def export(run: Run) -> None:
    chosen, kind, source = run.selection(), run.config.export.format, run.replicas.source
    policy = chosen.load(run.workdir).policy
    plan = _stock_plan(run, chosen, policy) if kind == "unrolled" else None
    is_shipped = plan is None or plan == policy.only_plan
    results = _results(run, policy, plan) if is_shipped else card.results(None, None, "")
    if not hosts.is_leader():
        return
    tasks = {
        task.name: asking.describe([q for q in run.train if q.task == task.name], run.replicas.tokenizer)
        for task in run.tasks
    }
    notes: dict[str, Any] = {"prompts": run.prompts, "tasks": tasks}
    if plan:
        only_labels = all("labels" in task for task in tasks.values())
        labels = [label for task in tasks.values() for label in task["labels"].values()] if only_labels else []
        files = exports.unrolled(source, plan, labels)
    elif kind == "routers":
        files, notes["model"] = exports.routers(policy), run.model
    else:
        files = exports.routed(source, policy)
    text = card.write(notes, run.model, kind, plan=plan, reason=chosen.reason * is_shipped, results=results)
    manifest.replace(_folder(run), files | {manifest.CARD: text.encode}, notes, tokenizers.copied(source))
    hosts.say(f"Export: {_folder(run)}" + " (a stock model with no fallback, for this task alone)" * bool(plan))


def _folder(run: Run) -> Folder:
    folder, source = run.workdir / "export", run.replicas.source
    if folder.is_local and os.path.lexists(folder.path) and not os.path.isdir(folder.path):
        raise InputError(f"{folder} must be a folder, or a link to one")
    if folder.is_local and source.is_local and source.folder == pathlib.Path(folder.path).resolve():
        raise InputError("model.name is this run's own export, which training or exporting would replace")
    return folder


def _stock_plan(run: Run, chosen: Selection, policy: Policy) -> Plan:
    if run.config.export.route:
        return Plan(routes.parse(run.config.export.route))
    if plan := policy.only_plan:
        return plan
    if policy.gates:
        raise InputError("this run's gates depend on the prompt; rerun its train stage with export.format=unrolled")
    fixed = chosen.load(run.workdir, "fixed").policy.only_plan if "fixed" in chosen.checkpoints else None
    example = routes.to_digits(fixed.route if fixed else routes.dense(policy.num_layers))
    raise InputError(f"this run ships routers, not one route; name one, such as export.route={example}")


def _results(run: Run, policy: Policy, plan: Plan | None) -> str:
    """The card's figures for the shipped policy, or for its only `plan` without the fallback. Every host helps."""
    dtype, summary = run.model["dtype"], hosts.agree(lambda: _summary(run, policy))
    if summary is None:
        return card.results(None, None, dtype)
    if plan and any(other != plan for other in trials.decide(run.store("eval"), run.test, policy)):
        summary = None  # some of its questions fell back
    in_float32 = None if summary and dtype == "float32" else _measure_in_float32(run, plan or policy)
    return card.results(summary, in_float32, dtype)


def _summary(run: Run, policy: Policy) -> dict[str, Any] | None:
    """The evaluation, if it is of this policy on these test questions."""
    try:
        summary = run.workdir.read_json(_SUMMARY) if run.workdir.exists(_SUMMARY) else {}
    except DamagedError:
        hosts.warn(f"{run.workdir / _SUMMARY} is damaged, so the card has no figures; run the evaluate stage again")
        return None
    wanted = {"policy": policy.identity, "test": run.test_identity}
    return summary if all(summary.get(key) == value for key, value in wanted.items()) else None


def _measure_in_float32(run: Run, method: Policy | Plan) -> metrics.Figures | None:
    """bfloat16 rounds differently in each library, so only a float32 figure can be reproduced in PyTorch."""
    replicas = run.replicas
    if run.model["dtype"] != "float32":
        replicas.unload()
        try:
            replicas = Replicas(replicas.source, "float32", run.config.mesh.data, run.config.mesh.model)
            replicas.require_devices()
        except InputError:
            return None
    store = Store(run.workdir / "eval", replicas, run.config.search.chunk_size)
    rollouts = trials.run(store, run.test, {"export": method}, title="export in float32", outputs=True)["export"]
    return metrics.compare(run.test, rollouts, rollouts)
