import dataclasses
import re
import types

import numpy as np
import pytest

from drllm_jax.errors import InputError
from drllm_jax.evaluate import selection, terminal
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.statistics import Paired
from tests import tiny
from tests.evaluate import made

STORE = types.SimpleNamespace(replicas=types.SimpleNamespace(spec=types.SimpleNamespace(num_layers=4, width=8)))
QUESTIONS = made.labelled([0, 1] * 200)
THREE, TWO = (1, 1, 1, 0), (1, 0, 1, 0)


@pytest.fixture
def choose(monkeypatch):
    """Selects among candidates whose rollouts are given. A candidate's route is that of its last rollout."""

    def run(found, questions=QUESTIONS, policies=None, held_out=None, **settings):
        rows = {question: row for row, question in enumerate(questions)}

        def look_up(store, asked, methods, **_):
            return {name: [found[name][rows[question]] for question in asked] for name in methods}

        monkeypatch.setattr(selection.trials, "run", look_up)
        candidates = {name: Policy.fixed(found[name][-1].route, 8) for name in found if name != "dense"}
        return selection.choose(STORE, candidates | (policies or {}), questions, held_out=held_out or {}, **settings)

    return run


def right(count, route=made.DENSE):
    return made.rollouts(np.arange(400) < count, route)


def simulated(rng, questions, candidates, *, copies=1, gain=0.0):
    """Each candidate answers a third of the questions afresh, and as well as dense but for the first one's `gain`."""
    dense = rng.random(questions) < 0.6
    found = {"dense": dense}
    for index in range(candidates):
        afresh = rng.random(questions) < 0.6 + 3 * gain * (index == 0)
        found[f"c{index}"] = np.where(rng.random(questions) < 1 / 3, afresh, dense)
    return {name: made.rollouts(np.repeat(correct, copies)) for name, correct in found.items()}


@pytest.mark.parametrize(("candidates", "copies"), [(1, 1), (3, 1), (3, 4), (8, 1)])
def test_useless_candidates_ship_in_at_most_one_run_of_twenty(choose, candidates, copies):
    rng = np.random.default_rng(0)
    questions = [dataclasses.replace(question) for question in QUESTIONS[:150] for _ in range(copies)]
    decisions = [choose(simulated(rng, 150, candidates, copies=copies), questions) for _ in range(200)]
    assert np.mean([decision.name != "dense" for decision in decisions]) <= 0.05
    assert decisions[0].evidence["c0"]["n"] == 150


def test_a_planted_gain_ships(choose):
    rng = np.random.default_rng(0)
    assert np.mean([choose(simulated(rng, 400, 3, gain=0.1)).name == "c0" for _ in range(40)]) >= 0.95


def test_candidates_just_beyond_the_tolerance_rarely_ship(choose):
    rng, shipped = np.random.default_rng(0), []
    for _ in range(200):
        found = {f"c{index}": made.rollouts(rng.random(400) >= 0.0201, THREE) for index in range(4)}
        shipped.append(choose({"dense": right(400)} | found, tolerance=2).name != "dense")
    assert np.mean(shipped) <= 0.05


def test_more_candidates_need_more_evidence_and_searched_questions_supply_it(choose):
    found = {"dense": right(300), "value": right(305)}
    assert choose(found).name == "value"
    found |= {"paper": right(300), "fixed": right(300)}
    decision = choose(found)
    assert decision.name == "dense" and decision.policy.only_plan == Plan(made.DENSE)
    decision = choose(found, held_out={"value": Paired(600, 9, 1)})
    assert (decision.name, decision.evidence["value"]["n"], decision.evidence["value"]["fixed"]) == ("value", 1000, 14)


@pytest.mark.parametrize("settings", [{}, {"ship": "gates"}, {"budget": 0.75}, {"tolerance": 1}])
def test_the_reason_quotes_no_gain(choose, settings):
    reasons = {choose({"dense": right(240), "gates": right(count, THREE)}, **settings).reason for count in (300, 390)}
    assert len(reasons) == 1 and reasons.pop().startswith("Ships gates: ")


def test_a_budget_ships_the_best_within_it_even_at_a_loss(choose):
    found = {"dense": right(380), "gates": right(400), "gates_3": right(300, THREE), "gates_2": right(310, TWO)}
    assert choose(found | {"shortgpt": right(310, THREE)}, budget=0.75).name == "gates_2"
    assert choose(found | {"shortgpt": right(350, THREE)}, budget=0.75).name == "shortgpt"
    assert choose(found | {"early_exit": right(350, THREE)}, budget=0.74).name == "gates_2"
    assert choose(found, budget=1.0).name == "gates"
    with pytest.raises(InputError, match="no candidate runs within"):
        choose(found, budget=0.3)


def test_prompts_that_fall_back_do_not_disqualify_a_rung(choose):
    rung = right(6)[:6] + right(350, THREE)[6:]
    found = {"dense": right(380), "gates_3": rung, "shortgpt": right(250, THREE)}
    decision = choose(found, policies={"gates_3": tiny.random_gates([THREE])}, budget=0.75)
    assert decision.name == "gates_3" and decision.evidence["gates_3"]["mean_layers"] == 3 + 6 / 400


@pytest.mark.parametrize(("correct", "shipped"), [(303, "gates_3"), (320, "by_difficulty")])
def test_depth_by_difficulty_ships_only_with_a_clear_lead(choose, correct, shipped):
    found = {"dense": right(380), "gates_3": right(300, THREE), "by_difficulty": right(correct, THREE)}
    assert choose(found, budget=0.75).name == shipped


def test_gates_that_hardly_ever_run_are_not_cheap():
    idle = selection.Trial(Paired(400, 0, 0), 0.0, mean_layers=3.99, depth=2)
    assert selection.rule({"gates_2": idle}, 4, tolerance=2)[0] == "dense"
    assert selection.rule({"gates_2": idle._replace(mean_layers=2.01)}, 4, tolerance=2)[0] == "gates_2"


def test_routers_are_held_to_their_measured_depth(choose):
    found = {"dense": right(380), "value": right(6)[:6] + right(390, THREE)[6:], "shortgpt": right(250, THREE)}
    assert choose(found, policies={"value": tiny.random_routers(0)}, budget=0.75).name == "shortgpt"


def test_a_result_at_chance_is_called_that(choose):
    found = {"dense": right(380), "gates_3": right(205, THREE)}
    assert re.search("at chance.* 50%", choose(found, budget=0.75).reason)
    assert "chance" not in choose(found | {"gates_3": right(260, THREE)}, budget=0.75).reason


@pytest.mark.parametrize(("tolerance", "name"), [(0, "gates"), (2, "gates_3"), (6, "gates_3"), (9, "gates_2")])
def test_a_tolerance_ships_the_cheapest_that_is_shown_to_meet_it(choose, tolerance, name):
    found = {"dense": right(300), "gates": right(350), "gates_3": right(300, THREE), "gates_2": right(280, TWO)}
    assert choose(found, tolerance=tolerance).name == name


@pytest.mark.parametrize(("tolerance", "name"), [(None, "gates"), (4, "gates"), (6, "gates_3"), (30, "gates_2")])
def test_text_is_judged_by_perplexity(choose, tolerance, name):
    rng = np.random.default_rng(0)
    lengths = rng.integers(20, 200, 60)
    dense = -lengths * rng.normal(3, 0.5, 60)

    def times(ratio, route):
        return made.scored(dense - lengths * rng.normal(np.log(ratio), 0.01, 60), route)

    found = {"gates": times(0.9, made.DENSE), "gates_3": times(1.05, THREE), "gates_2": times(1.25, TWO)}
    decision = choose({"dense": made.scored(dense)} | found, made.passages(lengths), tolerance=tolerance)
    assert decision.name == name and "chance" not in decision.reason
    assert re.search(r"gates on 2 layers .* \+2[45]\.\d%", terminal.evidence_table(decision.evidence))


def test_text_and_questions_do_not_mix(choose):
    with pytest.raises(InputError, match="perplexity"):
        choose({"dense": right(1), "gates": right(1)}, QUESTIONS[1:3] + made.passages([3]))
