"""Kept states and drafted replies change what a search costs, and nothing that it finds."""

import numpy as np
import pytest

from drllm_jax.engine import generation, wave
from drllm_jax.engine.replicas import Replicas
from drllm_jax.model.source import Source
from drllm_jax.search import waves
from drllm_jax.search.mcts import MCTS
from drllm_jax.tasks import prompts
from drllm_jax.tasks.graders import Grader, Verdict
from drllm_jax.tasks.task import Example, Style
from tests import tiny


class Rare(Grader):
    """Reads the whole reply, and seldom accepts one, so that searches last several waves."""

    def grade(self, reply, answer):
        return Verdict.CORRECT if sum(reply.text.encode()) % 23 == 0 else Verdict.WRONG


STYLE = Style("Question: {question}\nAnswer:", Rare(), max_new_tokens=4)


@pytest.fixture(scope="module")
def tokenizer(model):
    return Replicas(Source(model), "float32").tokenizer


def search(engine, tokenizer, count=4):
    examples = [Example(word, f"{word} cat", "12") for word in tiny.WORDS[:count]]
    settings = {"simulations": 30, "exploration": 1.8, "length_penalty": 3.0, "random_child": 0.1}
    trees = {prompts.ask("task", e, STYLE, tokenizer): MCTS(tiny.LAYERS, seed=e.id, **settings) for e in examples}
    return waves.search(engine, tokenizer, trees)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_verdicts_are_those_of_plain_greedy_decoding(engines, stocks, tokenizer, family):
    found = search(engines(family), tokenizer, 4 if family == "llama" else 1)
    for question, rollouts in found.items():
        assert rollouts[0].route == (1, 1, 1, 1) and len({one.route for one in rollouts}) == len(rollouts)
        for rollout in rollouts:
            reference = tiny.unrolled(stocks(family), rollout.route)
            reply = tokenizer.reply(tiny.greedy(reference, question.prompt, STYLE.max_new_tokens), ())
            assert rollout.verdict == STYLE.grader.grade(reply, "")
            gold = tiny.logprob(reference, question.prompt, question.continuations[0])
            assert rollout.gold_logprob == pytest.approx(gold, abs=1e-3)
    if family == "llama":
        assert max(map(len, found.values())) > 11 and any(one.correct for own in found.values() for one in own)


def test_memory_decides_only_how_much_is_computed_again(engine, tokenizer, monkeypatch):
    computed, compute = [], wave.Wave._compute
    monkeypatch.setattr(wave.Wave, "_compute", lambda *args: computed.append(len(args[-1])) or compute(*args))
    results, work = [], []
    # Room for all questions, for one or two at a time, and for none.
    for capacity in (4096, 1024, 0):
        monkeypatch.setattr(waves, "_capacity", lambda *_, capacity=capacity: capacity)
        results.append([rollout for own in search(engine, tokenizer).values() for rollout in own])
        work.append(sum(computed))
        computed.clear()
    for found in results[1:]:
        assert [one[:2] for one in found] == [one[:2] for one in results[0]]
        np.testing.assert_allclose([one.gold_logprob for one in found], [one.gold_logprob for one in results[0]], 1e-4)
    assert max(work[:2]) < work[2]


def test_later_waves_expect_an_earlier_reply(engine, tokenizer, monkeypatch):
    expected, replies, generate = [], [], generation.generate

    def watched(engine, jobs, space):
        expected.append({job.expected for job in jobs})
        found = generate(engine, jobs, space=space)
        replies.append({tuple(reply.tokens) for reply in found})
        return found

    monkeypatch.setattr(generation, "generate", watched)
    search(engine, tokenizer)
    assert expected[0] == {()} and expected[1] <= replies[0]
