import pytest

from drllm_jax import routes
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.errors import InputError
from drllm_jax.search.labels import Findings, best_route, record
from drllm_jax.tasks import arithmetic
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import Example


def test_the_label_is_the_shortest_correct_route():
    verdicts = {"1111": "correct", "1021": "correct", "0011": "wrong"}
    rollouts = [Rollout(routes.parse(digits), Verdict(verdict)) for digits, verdict in verdicts.items()]
    assert best_route(rollouts) == (1, 1, 1, 1)
    assert best_route([*rollouts, Rollout((1, 1, 0, 1), Verdict.CORRECT)]) == (1, 1, 0, 1)
    assert best_route(rollouts[2:]) is None


def test_the_twin_of_a_screened_question_is_no_evidence_either():
    examples = [Example(str(row), text, "2") for row, text in enumerate(["One and one?", "1 + 1", "one and ONE?"])]
    questions = [Question("task", example, arithmetic.STYLE, "", (1,), ((2,),)) for example in examples]
    rows = [record(one, [Rollout((1, 1), Verdict.CORRECT)], screened=one.id == "0") for one in questions]
    assert Findings.gather(questions, lambda: rows).screened.tolist() == [True, False, True]
    for damaged in ([], rows[:2], rows + rows[:1]):
        with pytest.raises(InputError, match="run the search stage again"):
            Findings.gather(questions, damaged.__iter__)
