"""The evaluate stage: what ships and every baseline on the test questions, and the report."""

import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from drllm_jax import config as configuration
from drllm_jax import routes
from drllm_jax.evaluate import metrics, names, plots, report, selection, speed, terminal, testing, verdict, warnings
from drllm_jax.evaluate.metrics import Figures
from drllm_jax.evaluate.testing import Outcomes, Tester
from drllm_jax.export import folder as exports
from drllm_jax.export import snippets
from drllm_jax.methods import calibration, pruning, rivals
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.runs.run import Run
from drllm_jax.statistics import spread
from drllm_jax.storage import Folder, json_line
from drllm_jax.store import trials
from drllm_jax.store.checkpoints import Fitted
from drllm_jax.store.hosts import is_leader, say
from drllm_jax.store.keys import code_digest, describe

# The summary goes first and is written last, so that it vouches for the rest.
_FILES = (
    *("eval/summary.json", "eval/results.json", "eval/predictions.jsonl", "report.html"),
    *(f"eval/plots/{name}.png" for name in plots.NAMES),
)


def evaluate(run: Run) -> None:
    chosen, store = run.selection(), run.store("eval")
    fitted = {name: chosen.load(run.workdir, name) for name in chosen.checkpoints}
    policy, layers = fitted["routed"].policy, run.replicas.spec.num_layers
    influence = pruning.influence(run.store("routers"), run.train)
    tester = Tester(store, run.test, logprobs=any(map(calibration.has_few_labels, run.test)))

    routed = tester.plans(policy)
    depth = selection.depth(policy, float(np.mean([sum(plan.route) for plan in routed.values()])))
    pruned = pruning.plans(influence, max(1, math.ceil(layers - depth - 1e-9)))
    plans = {
        "dense": tester.plans(Plan(routes.dense(layers))),
        "routed": routed,
        **{name: tester.plans(fitted[name].policy) for name in configuration.METHODS if name in fitted},
        "shuffled": testing.shuffled(routed, run.config.seed),
        **{name: tester.plans(plan) for name, plan in pruned.items()},
    }
    outcomes = tester.run(plans, title="test")
    outcomes |= _label_baselines(run, outcomes)
    trained, costs = _trained_baselines(run, influence)
    outcomes |= trained
    sweep = _curve(tester, fitted, influence, run.config.eval.budget_questions)
    timing = _timing(run, None if chosen.shipped == "dense" else policy)
    if not is_leader():
        return

    if costs:
        costs |= _own_costs(fitted)
    results = {task.name: _figures(run, outcomes, costs, task.name) for task in run.tasks}
    pooled = _figures(run, outcomes, costs, None)
    summary = _summary(run, chosen.shipped, policy, results, pooled, outcomes, timing) | {
        "budget_sweep": sweep,
        "paper": fitted["paper"].notes if "paper" in fitted else None,
        "gates": fitted["routed" if policy.gates else "gates"].notes if "gates" in fitted else None,
    }
    images = plots.draw(summary, routed)
    snippet = snippets.snippet(str(run.workdir / "export"), run.config.export.format, chosen.prompts)
    page = report.render(
        summary, results, selection=chosen, tasks=run.tasks, outcomes=outcomes, images=images, snippet=snippet
    )
    _remove(run.workdir, _FILES)
    for name, image in images.items():
        run.workdir.write(f"eval/plots/{name}.png", image)
    run.workdir.write("report.html", page.encode())
    run.workdir.write_lines("eval/predictions.jsonl", testing.predictions(outcomes))
    run.workdir.write_json("eval/results.json", results)
    run.workdir.write_json("eval/summary.json", summary)
    say(terminal.render(summary, results, str(run.workdir / "report.html")))


def discard(workdir: Folder) -> None:
    """Removes the figures of a policy that no longer ships, and nothing that a user put beside them."""
    _remove(workdir, (*_FILES, "eval/out_of_domain.json"))


def _remove(workdir: Folder, files: tuple[str, ...]) -> None:
    for name in files:
        workdir.remove(name)


def _label_baselines(run: Run, outcomes: Outcomes) -> Outcomes:
    found: Outcomes = {}
    for task in (task.name for task in run.tasks if task.style.kind == "labels"):
        train = [question for question in run.train if question.task == task]
        dense = {question: rollout for question, rollout in outcomes["dense"].items() if question.task == task}
        found.setdefault("majority", {}).update(calibration.majority(train, list(dense), run.replicas.spec.num_layers))
        calibrated = calibration.calibrated(run.store("eval"), train, dense, seed=run.config.seed)
        found.setdefault("calibrated", {}).update(calibrated)
    return found


def _trained_baselines(run: Run, influence: np.ndarray) -> tuple[Outcomes, dict[str, Figures]]:
    """Their rollouts, and what each costs to train and to run."""
    config, store, outcomes, costs = run.config, run.store("eval"), {}, {}
    share = config.routing.budget or 1.0
    pruned = pruning.shortgpt(influence, len(influence) - configuration.depth_within(share, len(influence)))
    settings = config.gates.to_dict()
    for name in configuration.baselines(config):
        rival = rivals.fit(
            store, name, run.train, run.tuning, share=share, pruned=pruned, settings=settings, seed=config.seed
        )
        found = trials.run(store, run.test, {name: rival.method}, title=f"test {name}", outputs=True)[name]
        outcomes[name] = dict(zip(run.test, found, strict=True))
        costs[name] = {
            "compute_share": rival.compute_share,
            "trained": rival.trained,
            "training_seconds": rival.seconds,
        }
    return outcomes, costs


def _own_costs(fitted: Mapping[str, Fitted]) -> dict[str, Figures]:
    """Only a run with trained baselines gets these, so that any other's results are the same on every rerun."""
    costs = {
        name: {"trained": one.notes.get("trained"), "training_seconds": one.notes.get("seconds")}
        for name, one in fitted.items()
    }
    return costs | {name: {"trained": 0, "training_seconds": 0.0} for name in ("dense", "shortgpt", "early_exit")}


def _curve(tester: Tester, fitted: Mapping[str, Fitted], influence: np.ndarray, count: int) -> list[Figures]:
    layers = len(influence)
    rungs: dict[int, Mapping[str, Policy | Plan]] = {
        kept: {"routed": one.policy, **pruning.plans(influence, layers - kept)}
        for name, one in fitted.items()
        if (kept := names.rung(name)) and kept < layers
    }
    if not rungs:
        return []
    full = {layers: {"routed": fitted["gates"].policy}} if "gates" in fitted else {}
    return testing.curve(tester, {**full, **rungs}, Plan(routes.dense(layers)), count)


def _timing(run: Run, policy: Policy | None) -> dict[str, Any]:
    """Stored, so that a finished run need not load its weights again."""
    replicas, store, questions = run.replicas, run.store("eval"), spread(run.test, speed.QUESTIONS)
    methods: dict[str, Policy | Plan] = {"dense": Plan(routes.dense(replicas.spec.num_layers))}
    methods |= {"routed": policy} if policy else {}
    device = [jax.devices()[0].device_kind, replicas.layout.model]
    inputs = [code_digest(speed), device, policy and policy.identity, list(map(describe, questions))]

    def measure() -> bytes:
        return json_line(speed.measure(replicas.engines[0], replicas.tokenizer, questions, methods))

    return json.loads(store.once("trials/*.json", measure, inputs=inputs))


def _figures(run: Run, outcomes: Outcomes, costs: Mapping[str, Figures], task: str | None) -> dict[str, Figures]:
    """On one task, or on all together."""
    found = testing.figures([question for question in run.test if task in (None, question.task)], outcomes)
    for name in found.keys() & costs.keys():
        found[name] |= {"compute_share": found[name]["layer_share"], **costs[name]}
    if run.findings is not None and not metrics.is_text(run.test):
        found[names.CEILING] = testing.ceiling(run.findings, task)
    return found


def _summary(
    run: Run,
    shipped: str,
    policy: Policy,
    results: Mapping[str, Mapping[str, Figures]],
    pooled: dict[str, Figures],
    outcomes: Outcomes,
    timing: dict[str, Any],
) -> dict[str, Any]:
    config, plan = run.config, policy.only_plan
    dense, routed = (list(outcomes[name].values()) for name in ("dense", "routed"))
    against: dict[str, Figures] = {
        name: metrics.compare(run.test, [outcomes[name][question] for question in run.test], routed)
        for name in ("shortgpt", "early_exit", "calibrated")
        if name in pooled
    }
    chance = metrics.at_chance(run.test, routed)
    routing = config.routing
    facts = verdict.Facts(shipped, pooled, against, chance, routing.budget, routing.tolerance, routing.ship != "auto")
    outcome, headline = verdict.headline(facts)
    fallback = float(np.mean([not rollout.gates for rollout in routed])) if policy.gates else None
    # With export.route the export is another model than the one that was measured.
    size = None if config.export.route else exports.size(run.replicas.source, policy, config.export.format)
    stock_layers = sum(plan.route) if plan and config.export.format != "unrolled" else None
    files = [file for file in (config.data.train, config.data.validation, config.data.test) if file]
    return {
        "outcome": outcome,
        "headline": headline,
        "verdict": verdict.finding(facts),
        "cost": verdict.cost(facts, timing, size),
        "next": verdict.next_steps(facts, workdir=str(run.workdir), stock_layers=stock_layers),
        "warnings": warnings.about(run.test, dense, chance=chance is not None)
        + verdict.cautions(facts, results, fallback or 0),
        "shipped": shipped,
        "route": plan and routes.to_digits(plan.route),
        "fallback_share": fallback,
        "policy": policy.identity,
        "test": run.test_identity,
        "data": [task.name for task in run.tasks if task.name != "custom"] + files,
        "pooled": pooled,
        "routed_against": {name: {key: one[key] for key in ("delta", "delta_ci95")} for name, one in against.items()},
        "speed": timing,
        "export_bytes": size,
    }
