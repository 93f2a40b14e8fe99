"""Shared-prefix rollouts give the verdicts of plain greedy decoding."""

import dataclasses
import json
import math

import numpy as np
import pytest

from drllm_jax import RoutedLM, routes
from drllm_jax.engine.rollouts import Rollout, roll_out
from drllm_jax.routing.policy import Plan
from drllm_jax.tasks import arc, arithmetic, dart, prompts
from drllm_jax.tasks.graders import Exact, Reply, Verbatim, Verdict
from drllm_jax.tasks.task import Example, Style
from tests import tiny

DENSE = Plan(routes.dense(tiny.LAYERS))
EXACT = Style("{question}", Exact(), stop=tuple("aeiou"), max_new_tokens=6)


def run(lm, examples, style, methods, **options):
    pairs = [(prompts.ask("task", example, style, lm.tokenizer), method) for example in examples for method in methods]
    return pairs, roll_out(lm.replicas.engines[0], lm.tokenizer, pairs, **options)


def assert_plain_verdicts(lm, style, examples, tried):
    pairs, found = run(lm, examples, style, list(map(Plan, tried)))
    asked, chosen = [question.prompt for question, _ in pairs], [plan for _, plan in pairs]
    plain = lm.generate(asked, style.max_new_tokens, chosen, stop=style.stop, after_text=True)
    expected = [
        style.grader.grade(Reply(reply.text, reply.ended_by), question.example.answer) == "correct"
        for reply, (question, _) in zip(plain, pairs, strict=True)
    ]
    assert [rollout.correct for rollout in found] == expected
    gold = lm.score(asked, [question.continuations[0] for question, _ in pairs], chosen)
    np.testing.assert_allclose([rollout.gold_logprob for rollout in found], gold, atol=1e-3)
    return expected


@pytest.fixture(scope="module")
def smollm2():
    return RoutedLM.from_pretrained(tiny.SMOLLM2, dtype="float32")


@pytest.fixture(scope="module")
def answered(lm):
    """Questions whose answers are the dense model's replies."""
    texts = [f"{a} {b}" for a in tiny.WORDS[:4] for b in tiny.WORDS]
    replies = zip(texts, lm.generate(texts, 6, stop=EXACT.stop, after_text=True), strict=True)
    return [
        Example(text, text, one.text.strip()) for text, one in replies if one.ended_by == "stop" and one.text.strip()
    ]


ROUTES = [routes.dense(30), *(routes.edited(routes.dense(30), [layer], count) for layer, count in ((27, 0), (14, 2)))]


def test_arithmetic(smollm2):
    examples = [Example(text, text, str(eval(text))) for text in ("10 + 10", "2 + 2", "11 * 2", "817 + 469")]
    assert set(assert_plain_verdicts(smollm2, arithmetic.STYLE, examples, ROUTES)) == {True, False}


def test_maths_with_an_opened_box(smollm2):
    examples = [Example("a", "What is $3^2 + 4$?", "\\frac{26}{2}"), Example("b", "Solve $3x = 51$.", "170")]
    assert set(assert_plain_verdicts(smollm2, dart.style(chat=False), examples, ROUTES[:2])) == {True, False}


def test_letters(smollm2):
    examples = [Example(key, "Which is an animal?", key, ("dog", "rock")) for key in "AB"]
    assert set(assert_plain_verdicts(smollm2, arc.lettered(chat=False), examples, ROUTES[:2])) == {True, False}


class AnyText(Verbatim):
    def grade(self, reply, answer):
        return "correct" if reply == (f" {answer}", "stop") else "wrong"


def test_an_answer_in_other_tokens_than_the_gold_ones_is_still_right(smollm2):
    style = Style("{question}", AnyText(), stop=(".",), max_new_tokens=8, reply=" {answer}.")
    question = prompts.ask("task", Example("a", "The capital of France is", "Paris"), style, smollm2.tokenizer)
    spelled = tuple(token for char in " Paris." for token in smollm2.tokenizer.encode(char))
    pairs = [(one, Plan(ROUTES[0])) for one in (question, dataclasses.replace(question, continuations=(spelled,)))]
    gold, other = roll_out(smollm2.replicas.engines[0], smollm2.tokenizer, pairs)
    assert gold.correct and other.correct and other.gold_margin < 0 < gold.gold_margin
    assert other.soft_reward <= gold.soft_reward


@pytest.mark.parametrize("outputs", [False, True])
def test_a_newline_before_the_answer_does_not_end_the_reply(smollm2, outputs):
    style = Style("{question}", Exact(), stop=("\n",), max_new_tokens=8)
    text = "Lima\nLima\nLima\nLima"
    assert smollm2.generate([text], 1)[0].text == "\n"
    assert run(smollm2, [Example("a", text, "Lima")], style, [Plan(ROUTES[0])], outputs=outputs)[1][0].correct


def test_worth_follows_the_verdict_and_then_the_gold_replys_probability():
    def soft_reward(verdict, chance, margin):
        return Rollout((1,), Verdict(verdict), math.log(chance), margin).soft_reward

    assert soft_reward("correct", 0.81, 2) == pytest.approx(0.9)
    assert soft_reward("correct", 0.01, -3) == soft_reward("correct", 0.3, 1) == pytest.approx(0.5**0.5)
    assert soft_reward("wrong", 0.25, -1) == pytest.approx(0.5)
    assert soft_reward("wrong", 0.81, 2) == 0
    assert [Rollout((1,), Verdict(verdict)).soft_reward for verdict in ("correct", "unparsed")] == [1, 0]


def test_exact_answers_under_every_edit(lm, answered):
    verdicts = assert_plain_verdicts(lm, EXACT, answered[:5], [DENSE.route, *routes.one_edit_routes(tiny.LAYERS)])
    assert verdicts[::9] == [True] * 5 and False in verdicts


@pytest.mark.parametrize("outputs", [False, True])
def test_an_accepted_answer_is_right(lm, answered, outputs):
    # The first token already rules the main answer out.
    wrong = [dataclasses.replace(example, answer="#no") for example in answered[:5]]
    right = [dataclasses.replace(example, answer="#no", accepted=("#", example.answer)) for example in answered[:5]]
    _, found = run(lm, wrong + right, EXACT, [DENSE], outputs=outputs)
    assert [rollout.verdict for rollout in found] == ["wrong"] * 5 + ["correct"] * 5


def test_policies_and_their_plans_give_the_same_rollouts(lm, stocks, answered):
    policy = tiny.random_gates()
    pairs, found = run(lm, answered[:1], EXACT, [policy, policy.only_plan, DENSE], outputs=True)
    reference = tiny.unrolled(stocks("llama"), policy.only_plan.route, policy.only_plan.scales)
    assert found[0] == found[1] and found[0].gates == policy.only_plan.gates_identity and not found[2].gates
    assert found[0].output == lm.tokenizer.reply(tiny.greedy(reference, pairs[0][0].prompt, 6), EXACT.stop).text


def test_ranked_choices(lm, stocks):
    example = Example("a", "red cat", "B", ("one two", "one dog bird", "sun"))
    pairs, found = run(lm, [example], arc.RANKED, list(map(Plan, tiny.random_routes(4))), outputs=True, logprobs=True)
    for (question, plan), rollout in zip(pairs, found, strict=True):
        reference = tiny.unrolled(stocks("llama"), plan.route)
        scores = np.array([tiny.logprob(reference, question.prompt, tokens) for tokens in question.continuations])
        assert rollout.output == example.choices[scores.argmax()]
        assert rollout.logprobs == pytest.approx(scores, abs=1e-3)
        assert rollout.gold_logprob == pytest.approx(scores[1] - np.logaddexp.reduce(scores), abs=1e-3)
        assert rollout.gold_margin == pytest.approx(scores[1] - max(scores[0], scores[2]), abs=1e-3)
        assert Rollout.from_json(json.loads(json.dumps(rollout.to_json()))) == rollout


def test_a_choice_that_is_accepted_or_reads_like_the_gold_one_is_right(lm):
    long = "one dog bird rain snow"
    examples = [
        Example("wrong", "red cat", "B", ("sun", long, "sun")),
        Example("accepted", "red cat", "B", ("sun", long, "sun"), accepted=("C",)),
        Example("copy", "red cat", "C", ("sun", long, "sun")),
        Example("all", "red cat", "B", ("sun", "sun")),
    ]
    assert [rollout.correct for rollout in run(lm, examples, arc.RANKED, [DENSE])[1]] == [False, True, True, True]


def test_many_labels_give_the_same_verdicts_with_and_without_scoring_them_all(lm):
    style = Style("{question}:", None, labels=tiny.WORDS)
    examples = [Example(label, "red cat", label) for label in tiny.WORDS]
    quick, full = (run(lm, examples, style, [DENSE], outputs=True, logprobs=every)[1] for every in (False, True))
    best = tiny.WORDS[np.argmax(full[0].logprobs)]
    assert [(one.output, one.correct) for one in quick] == [(best, label == best) for label in tiny.WORDS]
    assert [one.verdict for one in full] == [one.verdict for one in quick]


def test_a_passage_gets_its_log_probability(lm, stocks):
    [(question, _)], [rollout] = run(
        lm, [Example("a", "", "red cat sun")], Style("{question}", None, perplexity=True), [DENSE]
    )
    expected = tiny.logprob(stocks("llama"), question.prompt, question.continuations[0])
    assert rollout.correct and rollout.gold_logprob == pytest.approx(expected, abs=1e-3)
