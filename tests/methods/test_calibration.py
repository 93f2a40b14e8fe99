import dataclasses

import numpy as np
import pytest

from drllm_jax.methods import calibration
from tests.evaluate import made

MANY = dataclasses.replace(made.LABELS, labels=tuple(f"label {index}" for index in range(77)))


def test_the_majority_is_that_of_the_training_questions():
    found = calibration.majority(made.labelled([1, 1, 0]), made.labelled([0, 0, 1]), 4).values()
    assert [(one.output, one.correct, sum(one.route)) for one in found] == [("yes", right, 0) for right in (0, 0, 1)]


@pytest.mark.parametrize(("style", "most"), [(made.LABELS, 256), (MANY, 616)])
def test_biases_are_undone_from_a_bounded_sample_of_a_sorted_file(monkeypatch, style, most):
    rng, count, asked = np.random.default_rng(0), len(style.labels), []
    biases = 20.0 * rng.permutation(count)
    train, test = made.labelled(sorted(rng.integers(count, size=3000)), style), made.labelled(range(count), style)

    def answer(question):
        logprobs = 4 * np.eye(count)[question.gold] + 0.5 * rng.normal(size=count) - biases
        return made.rollouts([logprobs.argmax() == question.gold])[0]._replace(logprobs=tuple(logprobs))

    def run(store, questions, methods, **_):
        asked.append(len(questions))
        return {"dense": list(map(answer, questions))}

    monkeypatch.setattr(calibration.trials, "run", run)
    dense = {question: answer(question) for question in test}
    found = calibration.calibrated(None, train, dense, seed=0)
    assert sum(one.correct for one in dense.values()) == 1 and all(one.correct for one in found.values())
    assert asked == [most] + [count] * (style is MANY)


def test_scores_that_say_nothing_give_the_commonest_label():
    rng = np.random.default_rng(0)
    logprobs = rng.normal(size=(300, 2))
    scale, biases = calibration.fit(logprobs, (rng.random(300) < 0.85).astype(int))
    assert np.argmax(scale * logprobs + biases, axis=1).all()


def test_many_labels_are_scored_until_they_differ():
    labels = ((5, 1), (5, 6, 7, 1), (5, 6, 8, 9, 1), *((token, 3, 1) for token in range(10, 84)))
    question = dataclasses.replace(made.labelled([0], MANY)[0], continuations=labels)
    assert calibration.abridged(question).continuations[:4] == ((5, 1), (5, 6, 7), (5, 6, 8), (10,))
