import numpy as np
import pytest

from drllm_jax.evaluate import metrics, verdict
from tests.evaluate import made

QUESTIONS, CHEAP = made.labelled([0, 1] * 200), (1, 1, 1, 0)


def facts(routed, route=made.DENSE, *, shipped="gates", calibrated=None, shortgpt=210, **limits):
    """Each method gets so many of 400 questions right, and dense 280."""
    counts = {"dense": 280, "routed": routed, "shortgpt": shortgpt, "early_exit": 200, "calibrated": calibrated}
    routes = {"routed": route, "shortgpt": CHEAP}
    found = {
        name: made.rollouts(np.arange(400) < count, routes.get(name, made.DENSE))
        for name, count in counts.items()
        if count
    }
    pooled = {name: metrics.compare(QUESTIONS, found["dense"], one) for name, one in found.items()}
    against = {name: metrics.compare(QUESTIONS, one, found["routed"]) for name, one in found.items()}
    return verdict.Facts(shipped, pooled, against, metrics.at_chance(QUESTIONS, found["routed"]), **limits)


@pytest.mark.parametrize(
    ("case", "outcome", "line"),
    [
        (facts(340), "good", "Yes: +15.0 points."),
        (facts(340, CHEAP), "good", "Yes: +15.0 points with 75% of the layers."),
        (facts(340, calibrated=300), "good", "Yes: +15.0 points."),
        (facts(340, calibrated=338), "mixed", "Only as calibration does"),
        (facts(282), "mixed", "Not clearly"),
        (facts(260), "bad", "No, it hurts: -5.0 points."),
        (facts(280, shipped="dense"), "mixed", "No: nothing"),
        (facts(279, CHEAP), "good", "Yes, it is cheaper"),
        (facts(260, CHEAP), "mixed", "It is cheaper, at a loss: -5.0 points"),
        (facts(260, CHEAP, tolerance=10), "good", "Yes, it is cheaper"),
        (facts(204, CHEAP, budget=0.75), "bad", "No: the result is at chance."),
    ],
)
def test_the_headline_says_whether_it_is_good(case, outcome, line):
    found = verdict.headline(case)
    assert found[0] == outcome and found[1].startswith(line)


def test_the_verdict_says_how_much_is_more_than_calibration():
    assert "75.0%, so routing gives more than calibration: +10.0 points" in verdict.finding(facts(340, calibrated=300))
    assert "not clearly more than calibration: +0.5 points" in verdict.finding(facts(340, calibrated=338))
    assert "calibration alone gains nothing" in verdict.finding(facts(340, calibrated=270))
    assert "less than calibration: -5.0 points" in verdict.finding(facts(340, calibrated=360))


def test_a_baseline_that_wins_on_test_is_named():
    assert verdict.cautions(facts(300, CHEAP), {}, 0.02) == []
    beaten, fell_back = verdict.cautions(facts(240, CHEAP, shortgpt=270), {}, 0.5)
    assert beaten.startswith("ShortGPT clearly beats what ships") and fell_back.startswith("50% of the test prompts")


def test_pooling_hides_no_tasks_loss():
    results = {"sums": facts(380).pooled, "science": facts(260).pooled}
    assert verdict.cautions(facts(320), results, 0) == ["science: routing clearly hurts this task, by 5.0 points."]


def test_the_cost_gives_both_times_and_the_size():
    timing = {"device": "cpu", "batch": 16, "cut_replies": False}
    timing |= {"dense": {"seconds_per_question": 1.2, "questions_per_second": 4}}
    timing |= {"routed": {"seconds_per_question": 0.9, "questions_per_second": 5.5}}
    assert verdict.cost(facts(300), timing, 269_030_016) == (
        "On this run's CPU, a question takes 900 ms routed and 1.20 s dense (0.75 of the time). In batches of 16, "
        "routed does 5.5 a second and dense 4. The export takes 269 MB."
    )
    assert [verdict.size(count) for count in (12, 999_999, 3_400_000_000)] == ["12 bytes", "1 MB", "3.4 GB"]


def test_next_steps_suit_the_result():
    def steps(case, stock_layers=None):
        found = verdict.next_steps(case, workdir="my run", stock_layers=stock_layers)
        return " ".join(f"{step['why']} {step['run']}" for step in found)

    good = steps(facts(340), 4)
    assert "--workdir='my run'" in good and "no fallback" in good and "export.format=unrolled" in good
    assert "unrolled" not in steps(facts(340)) and "tolerance" not in steps(facts(340, CHEAP, budget=0.75))
    assert "raise routing.budget" in steps(facts(204, CHEAP, budget=0.75))
    assert "generate" not in steps(facts(280, shipped="dense"), 4)
