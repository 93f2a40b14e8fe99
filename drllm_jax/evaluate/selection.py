"""Which candidate to ship. Test questions have no part in it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from drllm_jax import routes
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.errors import InputError
from drllm_jax.evaluate import metrics, names
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.statistics import RISK, Paired, PairedText
from drllm_jax.store import trials
from drllm_jax.store.chunks import Store
from drllm_jax.tasks.prompts import Question

_UNTRAINED = ("shortgpt", "early_exit")


class Decision(NamedTuple):
    name: str
    policy: Policy
    reason: str
    evidence: dict[str, dict[str, Any]]


class Trial(NamedTuple):
    """How one candidate did against dense."""

    gain: Paired | PairedText  # on all of its held-out questions
    validation_gain: float  # on those that every candidate answered
    mean_layers: float
    depth: float  # of a prompt that does not fall back


def choose(
    store: Store,
    candidates: Mapping[str, Policy],
    questions: Sequence[Question],
    *,
    held_out: Mapping[str, Paired | None],
    ship: str = "auto",
    budget: float | None = None,
    tolerance: float | None = None,
) -> Decision:
    """Runs the candidates beside dense, and applies `rule`.

    Args:
        questions: validation questions that nothing was fitted or stopped on.
        held_out: more evidence for some candidates, from other questions.
    """
    spec, questions = store.replicas.spec, metrics.distinct(questions)
    dense = routes.dense(spec.num_layers)
    # Asking for the label alone spares scoring the unlikely ones.
    has_labels = any(question.style.kind == "labels" for question in questions)
    found = trials.run(store, questions, {"dense": Plan(dense), **candidates}, title="validate", outputs=has_labels)
    tried = {
        name: _trial(policy, questions, found["dense"], found[name], held_out.get(name))
        for name, policy in candidates.items()
    }
    if ship == "auto":
        unit = "% of dense's perplexity" if metrics.is_text(questions) else " points of dense"
        name, why = rule(tried, len(dense), budget=budget, tolerance=tolerance, unit=unit)
        if name == names.BY_DIFFICULTY:
            # One depth batches better and folds into a stock model, so it gives way only to a clear lead.
            rest = {other: trial for other, trial in tried.items() if other != name}
            plain = rule(rest, len(dense), budget=budget)
            if not metrics.paired(questions, found[plain[0]], found[name]).shows_gain():
                name, why = plain[0], f"{plain[1]}, but for depth by difficulty, which does not clearly lead it"
    else:
        name, why = ship, "routing.ship asks for it"
    reason = f"Ships {names.phrase(name)}: {why}."
    if name != "dense" and (chance := metrics.at_chance(questions, found[name])) is not None:
        reason += f" On validation questions it is at chance: not clearly above the {chance:.0%} that guessing gets."
    evidence = {name: _record(trial, RISK / len(tried)) for name, trial in tried.items()}
    return Decision(name, Policy.fixed(dense, spec.width) if name == "dense" else candidates[name], reason, evidence)


def rule(
    tried: Mapping[str, Trial],
    layers: int,
    *,
    budget: float | None = None,
    tolerance: float | None = None,
    unit: str = " points of dense",
) -> tuple[str, str]:
    """What ships, and why. The reason quotes no gain, as a winner's is flattered by the questions that chose it."""
    risk = RISK / max(len(tried), 1)  # Bonferroni: all the bounds hold together
    confidence = "with 95% confidence" + f" over all {len(tried)} candidates" * (len(tried) > 1)
    allowed = {name: trial for name, trial in tried.items() if budget is None or trial.depth <= budget * layers + 1e-9}
    bounds = {name: trial.gain.lower_bound(risk) for name, trial in allowed.items()}

    if tolerance is not None:
        # By the layers that ran: prompts that fall back are as good as dense, and as dear.
        near = [
            name for name in allowed if allowed[name].mean_layers < layers - 0.5 and bounds[name] >= -tolerance / 100
        ]
        if near:
            cheapest = min(near, key=lambda name: (allowed[name].mean_layers, -bounds[name]))
            return cheapest, f"it is the cheapest candidate within {tolerance:g}{unit}, {confidence}"
    missed = "" if tolerance is None else f"nothing cheaper is shown to be within {tolerance:g}{unit}, and "

    if budget is not None and budget < 1:
        if not allowed:
            raise InputError(f"no candidate runs within routing.budget={budget:g}; add gates to routing.methods")
        # Pruning competes on the same questions, so nothing ships that it beats there.
        best = max(allowed, key=lambda name: (allowed[name].validation_gain, name not in _UNTRAINED))
        return best, f"{missed}it did best on validation questions within the budget of {100 * budget:g}% of the layers"

    if passing := [name for name in allowed if allowed[name].gain.shows_gain(risk)]:
        return max(
            passing, key=bounds.__getitem__
        ), f"{missed}its gain on held-out questions is above zero, {confidence}"
    return "dense", f"{missed}no candidate's gain is clearly above zero"


def depth(policy: Policy, mean_layers: float) -> float:
    """The layers that a policy gives a prompt of its task. It is measured where it differs between prompts."""
    if policy.gates and policy.gates.preference is None:
        return float(policy.gates.routes.sum(axis=1).max())
    return sum(plan.route) if (plan := policy.only_plan) else mean_layers


def _trial(
    policy: Policy, questions: Sequence[Question], dense: list[Rollout], routed: list[Rollout], more: Paired | None
) -> Trial:
    gain, layers = metrics.paired(questions, dense, routed), metrics.mean_layers(routed)
    total = gain + more if more and isinstance(gain, Paired) else gain
    return Trial(total, gain.delta, layers, depth(policy, layers))


def _record(trial: Trial, risk: float) -> dict[str, Any]:
    gain = trial.gain
    counts = dataclasses.asdict(gain) if isinstance(gain, Paired) else {"n": gain.n, "measure": "perplexity"}
    figures = {"delta": gain.delta, "lower_bound": gain.lower_bound(risk), "passes": gain.shows_gain(risk)}
    return counts | figures | {"mean_layers": trial.mean_layers}
