"""Shared-prefix rollouts give the verdicts of plain greedy decoding."""

import dataclasses

import numpy as np
import pytest

from drllm_jax import RoutedLM, routes
from drllm_jax.inference.rollouts import roll_out
from drllm_jax.tasks import arc, arithmetic, dart, prompts
from drllm_jax.tasks.graders import Exact, Reply, Verbatim
from drllm_jax.tasks.task import Example, Style
from tests import tiny


def assert_plain_verdicts(lm, style, examples, menu):
    questions = [prompts.ask("task", example, style, lm.tokenizer) for example in examples]
    pairs = [(question, route) for question in questions for route in menu]
    found = roll_out(lm.replicas.decoders[0], lm.tokenizer, pairs)
    texts, chosen = [question.text for question, _ in pairs], [route for _, route in pairs]
    plain = lm.generate(texts, style.max_new_tokens, chosen, stop=style.stop)
    expected = [
        style.grader.grade(Reply(reply.text, reply.ended_by), question.example.answer) == "correct"
        for reply, (question, _) in zip(plain, pairs, strict=True)
    ]
    assert [rollout.correct for rollout in found] == expected
    gold = lm.score(texts, [question.continuations[0] for question, _ in pairs], chosen)
    np.testing.assert_allclose([rollout.gold_logprob for rollout in found], gold, atol=1e-3)
    return expected


@pytest.fixture(scope="module")
def smollm2():
    return RoutedLM.from_pretrained(tiny.SMOLLM2, dtype="float32")


MENU = [
    routes.dense(30),
    *(routes.edited(routes.dense(30), [layer], count) for layer, count in ((27, 0), (14, 2))),
]


def test_arithmetic(smollm2):
    examples = [Example(text, text, str(eval(text))) for text in ("10 + 10", "2 + 2", "11 * 2", "817 + 469")]
    assert set(assert_plain_verdicts(smollm2, arithmetic.STYLE, examples, MENU)) == {True, False}


def test_maths_with_an_opened_box(smollm2):
    examples = [Example("a", "What is $3^2 + 4$?", "\\frac{26}{2}"), Example("b", "Solve $3x = 51$.", "170")]
    assert set(assert_plain_verdicts(smollm2, dart.style(chat=False), examples, MENU[:2])) == {True, False}


def test_letters(smollm2):
    examples = [Example(key, "Which is an animal?", key, ("dog", "rock")) for key in "AB"]
    assert set(assert_plain_verdicts(smollm2, arc.lettered(chat=False), examples, MENU[:2])) == {True, False}


class AnyText(Verbatim):
    def grade(self, reply, answer):
        return "correct" if reply == (f" {answer}", "stop") else "wrong"


def test_an_answer_in_other_tokens_than_the_gold_ones_is_still_right(smollm2):
    style = Style("{question}", AnyText(), stop=(".",), max_new_tokens=8, reply=" {answer}.")
    question = prompts.ask("task", Example("a", "The capital of France is", "Paris"), style, smollm2.tokenizer)
    spelled = tuple(token for char in " Paris." for token in smollm2.tokenizer.encode(char))
    pair = (dataclasses.replace(question, continuations=(spelled,)), MENU[0])
    (rollout,) = roll_out(smollm2.replicas.decoders[0], smollm2.tokenizer, [pair])
    assert rollout.correct and rollout.gold_margin < 0


def test_exact_answers_under_every_edit(lm):
    texts = [f"{a} {b}" for a in tiny.WORDS for b in tiny.WORDS]
    style = Style("{question}", Exact(), stop=tuple("aeiou"), max_new_tokens=6)
    replies = lm.generate(texts, 6, stop=style.stop)
    examples = [
        Example(text, text, reply.text.strip())
        for text, reply in zip(texts, replies, strict=True)
        if reply.ended_by == "stop" and reply.text.strip()
    ]
    verdicts = assert_plain_verdicts(lm, style, examples[:5], [routes.dense(4), *routes.one_edit_routes(4)])
    assert verdicts[::9] == [True] * 5 and False in verdicts


def test_ranked_choices(lm, model):
    example = Example("a", "red cat", "B", ("one two", "one dog bird", "sun"))
    question, menu = prompts.ask("task", example, arc.RANKED, lm.tokenizer), tiny.random_routes(4)
    found = roll_out(lm.replicas.decoders[0], lm.tokenizer, [(question, route) for route in menu], outputs=True)
    for route, rollout in zip(menu, found, strict=True):
        reference = tiny.unrolled(tiny.stock(model), route)
        scores = np.array([tiny.logprob(reference, question.prompt, tokens) for tokens in question.continuations])
        assert rollout.output == example.choices[scores.argmax()]
        assert rollout.gold_logprob == pytest.approx(scores[1] - np.logaddexp.reduce(scores), abs=1e-3)
        assert rollout.gold_margin == pytest.approx(scores[1] - max(scores[0], scores[2]), abs=1e-3)
