"""Which candidate to ship. Test questions have no part in it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from drllm_jax.evaluate import trials
from drllm_jax.evaluate.candidates import Candidates
from drllm_jax.evaluate.shipped import NAMES
from drllm_jax.model.router import Policy
from drllm_jax.routes import Route
from drllm_jax.statistics import Paired
from drllm_jax.tasks.prompts import Question
from drllm_jax.train import domain


class Tried(NamedTuple):
    policy: Policy
    gain: Paired  # over dense
    mean_layers: float  # on validation questions

    def to_json(self) -> dict[str, Any]:
        gain = self.gain
        figures = {"delta": gain.delta, "lower_bound": gain.lower_bound, "passes": gain.is_gain}
        return vars(gain) | figures | {"mean_layers": self.mean_layers}


class Choice(NamedTuple):
    name: str
    policy: Policy
    reason: str
    tried: dict[str, Tried]


def validate(candidates: Candidates, policies: Mapping[str, Policy], questions: Sequence[Question]) -> dict[str, Tried]:
    found = trials.run(candidates.store, questions, {"dense": candidates.dense, **policies}, title="validate")
    before = [rollout.correct for rollout in found["dense"]]
    return {
        name: Tried(
            policy,
            Paired.of(before, (rollout.correct for rollout in found[name])),
            float(np.mean([sum(rollout.route) for rollout in found[name]])),
        )
        for name, policy in policies.items()
    }


def searched_gain(candidates: Candidates, chosen: Sequence[Route]) -> Paired:
    """The gain of one route for each searched question. Only routes that the search lacks are run."""
    findings = candidates.findings
    columns = {route: column for column, route in enumerate(findings.menu)}
    rows = np.flatnonzero(~findings.screened)
    after = findings.correct[rows, [columns[chosen[row]] for row in rows.tolist()]]
    missing = {findings.questions[row]: chosen[row] for row in rows[np.isnan(after)]}
    found = trials.run(candidates.store, list(missing), {"chosen": missing}, title="cross-validate")
    after[np.isnan(after)] = [rollout.correct for rollout in found["chosen"]]
    return Paired.of(findings.correct[rows, 0], after)


def choose(candidates: Candidates, policies: Mapping[str, Policy], validation: Sequence[Question], ship: str) -> Choice:
    """Ships the best candidate whose gain's one-sided 95% bound is above zero, or else dense.

    A validation set alone has too little power, so the searched questions join it, each routed out of fold.
    """
    guarded = {name: domain.guard(policy, candidates.domain) for name, policy in policies.items()}
    if ship == "paper":  # as published
        guarded["paper"] = policies["paper"]
    tried = validate(candidates, guarded, validation)
    for name, chosen in candidates.out_of_fold().items():
        tried[name] = tried[name]._replace(gain=tried[name].gain + searched_gain(candidates, chosen))

    passing = [name for name in tried if tried[name].gain.is_gain]
    if ship == "auto" and not passing:
        reason = "Ships the dense model: no candidate's gain is clearly above zero."
        return Choice("dense", Policy.fixed(candidates.dense, candidates.width), reason, tried)
    name = max(passing, key=lambda name: tried[name].gain.lower_bound) if ship == "auto" else ship
    gain = tried[name].gain
    reason = (
        f"Ships {NAMES[name]}{'' if ship == 'auto' else ', as routing.ship asks'}: {100 * gain.delta:+.1f} points "
        f"on {gain.n} held-out questions (one-sided 95% bound {100 * gain.lower_bound:+.1f})."
    )
    return Choice(name, tried[name].policy, reason, tried)
