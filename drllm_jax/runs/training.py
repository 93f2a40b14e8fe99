"""The train stage: fits the run's candidates, and chooses the one to ship."""

import dataclasses

from drllm_jax import config as configuration
from drllm_jax.evaluate import metrics, names, selection, terminal
from drllm_jax.methods import difficulty, gates, pruning, searched
from drllm_jax.methods.searched import Searched
from drllm_jax.methods.trainer import Recipe
from drllm_jax.routing.policy import Policy
from drllm_jax.runs import evaluating, exporting, logs
from drllm_jax.runs.run import Run
from drllm_jax.store import hosts
from drllm_jax.store.checkpoints import Fitted


def train(run: Run) -> None:
    if not run.is_trained():
        _fit_and_select(run)
    chosen = run.selection()
    hosts.say(f"\n{terminal.evidence_table(chosen.evidence)}\n{terminal.wrapped(chosen.reason)}")


def _fit_and_select(run: Run) -> None:
    routing, found = run.config.routing, _from_search(run)
    fitted = _gates(run)
    fitted |= _by_difficulty(run, list(fitted.values())) | {name: one.fitted for name, one in found.items()}
    # Shallower gates compete only where cost is asked for. Elsewhere they would just weaken the others' evidence.
    wants_cheaper = routing.budget is not None or routing.tolerance is not None
    candidates = {name: one.policy for name, one in fitted.items() if wants_cheaper or name in configuration.METHODS}
    decision = selection.choose(
        run.store("routers"),
        candidates | _pruned(run),
        run.evidence,
        held_out={name: one.held_out for name, one in found.items() if one.held_out},
        ship=routing.ship,
        budget=routing.budget,
        tolerance=routing.tolerance,
    )
    if hosts.is_leader():
        # What describes any previous policy goes before that does.
        evaluating.discard(run.workdir)
        exporting.discard(run)
        logs.write(run.workdir / "routers/logs", {name: one.notes for name, one in fitted.items()})
    routed = Fitted(decision.policy, fitted[decision.name].notes if decision.name in fitted else {})
    run.ship({"routed": routed, **fitted}, shipped=decision.name, reason=decision.reason, evidence=decision.evidence)


def _gates(run: Run) -> dict[str, Fitted]:
    config, layers = run.config, run.replicas.spec.num_layers
    if "gates" not in configuration.methods(config):
        return {}
    depths = configuration.depths(config, layers)
    recipe, foldable = Recipe(**config.gates.to_dict()), config.export.format == "unrolled"
    rungs = gates.fit(run.store("routers"), run.train, run.tuning, depths, recipe, seed=config.seed, foldable=foldable)
    return {"gates" if depth == layers else f"gates_{depth}": rung for depth, rung in zip(depths, rungs, strict=True)}


def _by_difficulty(run: Run, rungs: list[Fitted]) -> dict[str, Fitted]:
    """It needs a budget with depths on both sides of it, and a prompt to judge."""
    config, layers = run.config, run.replicas.spec.num_layers
    budget, depths = config.routing.budget or 1, configuration.depths(config, layers)
    if not depths[-1] < configuration.depth_within(budget, layers) < layers:
        return {}
    if config.export.format == "unrolled" or metrics.is_text(run.train):
        return {}
    parts = [rung.policy.gates for rung in rungs if rung.policy.gates]
    policy = difficulty.fit(run.store("routers"), run.train, parts, budget * layers)
    notes = rungs[-1].notes | {"trained": sum(rung.notes["trained"] for rung in rungs)}
    return {names.BY_DIFFICULTY: Fitted(policy, notes)}


def _from_search(run: Run) -> dict[str, Searched]:
    config = run.config
    if not configuration.needs_search(config):
        return {}
    assert run.findings
    found = searched.fit(
        run.store("routers"),
        run.findings,
        [name for name in configuration.methods(config) if name != "gates"],
        config.train.to_dict(),
        knob=config.routing.knob,
        seed=config.seed,
        guard_paper=config.routing.ship != "paper",  # when asked for, they ship as published
    )
    if "paper" in found:
        hosts.say(terminal.wrapped(logs.describe(found["paper"].fitted.notes)))
    if config.export.format == "unrolled" and "fixed" in found:  # a stock model has no fallback
        fixed = found["fixed"].fitted
        found["fixed"] = found["fixed"]._replace(
            fitted=dataclasses.replace(fixed, policy=fixed.policy.without_fallback())
        )
    return found


def _pruned(run: Run) -> dict[str, Policy]:
    """Under a budget the baselines compete too, so that nothing ships that they clearly beat."""
    spec = run.replicas.spec
    drop = spec.num_layers - configuration.depth_within(run.config.routing.budget or 1, spec.num_layers)
    if not drop:
        return {}
    plans = pruning.plans(pruning.influence(run.store("routers"), run.train), drop)
    return {name: Policy.fixed(plan.route, spec.width) for name, plan in plans.items()}
