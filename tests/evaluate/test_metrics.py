import dataclasses
import math

import pytest

from drllm_jax.engine.rollouts import Rollout
from drllm_jax.evaluate import metrics, tables, warnings
from drllm_jax.tasks import graders
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.task import Style
from tests.evaluate import made


def generated(count):
    style = Style("{question}", graders.Exact())
    return [dataclasses.replace(question, style=style) for question in made.labelled([1] * count)]


def test_figures_count_each_kind_of_reply():
    wrong, right = Verdict.WRONG, Verdict.CORRECT
    dense = [Rollout(made.DENSE, *one) for one in [(wrong, 0, 0, "I say yes"), (wrong, 0, 0, "no"), (right,), (right,)]]
    routed = [Rollout((1, 0, 1, 1), verdict) for verdict in (right, right, Verdict.TRUNCATED)] + dense[3:]
    expected = {"n": 4, "accuracy": 0.75, "delta": 0.25, "fixed": 2, "broken": 1, "format_fixes": 1, "truncated": 1}
    expected |= {"unparsed": 0, "mean_layers": 3.25, "layer_share": 3.25 / 4, "distinct_routes": 2}
    assert metrics.compare(generated(4), dense, routed).items() >= expected.items()


def test_only_dense_itself_has_no_uncertainty():
    questions, dense = made.labelled([0, 1] * 10), made.rollouts([0, 1] * 10)
    gated = [rollout._replace(gates="some") for rollout in dense]
    assert metrics.compare(questions, dense, dense)["delta_ci95"] == [0, 0]
    assert metrics.compare(questions, dense, gated)["delta_ci95"][1] > 0.05


def test_perplexity_is_over_all_tokens():
    figures = metrics.compare(made.passages([10, 30]), made.scored([-20, -60]), made.scored([-25, -75]))
    assert figures["perplexity"] == pytest.approx(math.exp(2.5)) and figures["accuracy"] is None
    assert tables.results({"routed": figures}).rows == [
        ["routed (shipped)", "12.18", "+64.9%", "+64.9% to +64.9%", "100.0%"]
    ]


def test_results_for_each_class():
    style = dataclasses.replace(made.LABELS, labels=("a", "b", "c"))
    named = [one._replace(output=label) for one, label in zip(made.rollouts([1, 1, 0, 1]), "aabb", strict=True)]
    assert metrics.by_class(made.labelled([0, 0, 0, 1], style), named) == {
        "macro_f1": pytest.approx((4 / 5 + 2 / 3) / 2),
        "classes": {
            "a": {"n": 3, "recall": 2 / 3, "precision": 1},
            "b": {"n": 1, "recall": 1, "precision": 0.5},
            "c": {"n": 0, "recall": None, "precision": None},
        },
    }


def test_always_naming_the_commonest_label_is_chance():
    questions = made.labelled([0] * 90 + [1] * 10)
    assert metrics.at_chance(questions, made.rollouts([1] * 90 + [0] * 10)) == pytest.approx(0.9)
    assert metrics.at_chance(questions, made.rollouts([1] * 98 + [0] * 2)) is None


def test_warnings_name_their_task_and_show_a_reply():
    good = made.labelled([0, 1] * 10, task="good")
    unread = [Rollout(made.DENSE, Verdict.UNPARSED, output="Well, let me see")] * 4
    formats, chance = warnings.about(good + generated(4), made.rollouts([1] * 20) + unread)
    assert formats.startswith("custom: of 4 dense replies, 4 were unparsed") and "'Well, let me see'" in formats
    assert chance.startswith("custom: the dense model got 0 of 4 right")
    assert warnings.about(made.passages([3, 4]), made.scored([-9, -9])) == []
