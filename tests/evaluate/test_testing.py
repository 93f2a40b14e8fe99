import collections

import numpy as np

from drllm_jax.evaluate import testing
from drllm_jax.routing.policy import Plan
from drllm_jax.search.labels import Findings
from tests.evaluate import made

DENSE, SHORT, GATED = Plan(made.DENSE), Plan((1, 1, 1, 0)), Plan(made.DENSE, "gated")


def test_no_plan_runs_twice_on_a_question(monkeypatch):
    questions, ran = made.labelled([0, 1] * 5), []

    def run(store, asked, methods, **_):
        ran.extend((question, plans[question]) for plans in methods.values() for question in asked)
        return {name: [(question, plans[question]) for question in asked] for name, plans in methods.items()}

    monkeypatch.setattr(testing.trials, "run", run)
    tester = testing.Tester(None, questions)
    routed = dict(zip(questions, [DENSE, SHORT, GATED, GATED, GATED] * 2, strict=True))
    methods = {"dense": tester.plans(DENSE), "routed": routed, "gates": routed, "early_exit": tester.plans(SHORT)}
    for limit in (4, None, 3):
        found = tester.run(methods, title="", limit=limit)
        assert all(len(one) == (limit or 10) for one in found.values())
        assert all(
            one[question] == (question, methods[name][question]) for name, one in found.items() for question in one
        )
    assert len(ran) == len(set(ran)) == 26


def test_plans_are_shuffled_within_their_task():
    first, second = made.labelled([0] * 20, task="a"), made.labelled([0] * 20, task="b")
    plans = dict(zip(first + second, [DENSE, SHORT] * 10 + [GATED] * 20, strict=True))
    found = testing.shuffled(plans, seed=0)
    assert found != plans and collections.Counter(map(found.get, first)) == {DENSE: 10, SHORT: 10}


def test_the_ceiling_counts_any_right_route():
    correct = np.array([[1.0], [0.0], [0.0], [0.0]])
    labels = [made.DENSE, SHORT.route, SHORT.route, None]
    findings = Findings(made.labelled([0] * 4), labels, np.zeros(4, bool), [made.DENSE], correct, correct, 4)
    expected = {"accuracy": 0.75, "fixed": 2, "mean_layers": 3.5, "unparsed": None, "split": "train"}
    assert testing.ceiling(findings, None).items() >= expected.items()
