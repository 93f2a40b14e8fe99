"""The rollout engine: runs and grades many (question, route) pairs together."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from drllm_jax import routes
from drllm_jax.inference.generation import Job, generate
from drllm_jax.inference.scoring import Scored, decide_routes, score
from drllm_jax.inference.wave import Request
from drllm_jax.model.decoder import Decoder
from drllm_jax.model.router import Policy
from drllm_jax.routes import Route
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question, Tokenizer
from drllm_jax.tasks.task import LETTERS

Pair = tuple[Question, Route | Policy]


class Rollout(NamedTuple):
    route: Route
    verdict: Verdict
    # Where choices are ranked, both are among the choices. A reply decoded in full has neither.
    gold_logprob: float | None = None
    gold_margin: float | None = None
    output: str | None = None

    @property
    def correct(self) -> bool:
        return self.verdict == Verdict.CORRECT

    @property
    def worth(self) -> float:
        """The root of the gold answer's probability, since a near miss says more about a route than a 0.

        A softened margin would not do: it rewards routes that merely flatten the logits.
        """
        # The gold reply is only one way to be right, so the verdict has the last word.
        if self.gold_logprob is None or ((self.gold_margin or 0) > 0) != self.correct:
            return float(self.correct)
        return math.exp(self.gold_logprob / 2)

    def to_json(self) -> dict[str, Any]:
        record = self._asdict() | {"route": routes.to_digits(self.route), "correct": self.correct}
        return {name: value for name, value in record.items() if value is not None}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        optional = (record.get(name) for name in cls._fields[2:])
        return cls(_parse_route(record["route"]), Verdict(record["verdict"]), *optional)


_parse_route = functools.lru_cache(maxsize=4096)(routes.parse)


def roll_out(decoder: Decoder, tokenizer: Tokenizer, pairs: Sequence[Pair], *, outputs: bool = False) -> list[Rollout]:
    """Each rollout is right or wrong exactly as plain greedy decoding of its route would be.

    With `outputs`, replies are decoded to their end and kept. Without, a reply is followed only until its
    verdict is settled, and the gold answer is scored.
    """
    done: dict[Pair, Rollout] = {}
    single_pass = [
        (question, route)
        for question, route in dict.fromkeys(pairs)
        if question.style.grader is None or (question.style.grader.follows_gold and not outputs)
    ]
    for pair, scored in zip(single_pass, score(decoder, [_request(*pair) for pair in single_pass]), strict=True):
        question = pair[0]
        if question.style.grader is None:
            done[pair] = _rank(question, scored, outputs)
        elif rollout := _verify(question, scored, tokenizer):
            done[pair] = rollout

    # Routes come first here, so that policies which agree on a question decode it only once.
    remaining = [pair for pair in dict.fromkeys(pairs) if pair not in done]
    undecided = [pair for pair in remaining if isinstance(pair[1], Policy)]
    requests = [Request(question.prompt, policy) for question, policy in undecided]
    chosen = dict(zip(undecided, decide_routes(decoder, requests), strict=True))
    settled = {pair: (pair[0], chosen.get(pair, pair[1])) for pair in remaining}
    distinct = list(dict.fromkeys(settled.values()))
    jobs = [_job(question, route, tokenizer, outputs) for question, route in distinct]
    for pair, (tokens, route, scores) in zip(distinct, generate(decoder, jobs), strict=True):
        question = pair[0]
        verdict = _grade(question, tokenizer, tokens)
        if outputs:
            done[pair] = Rollout(route, verdict, output=tokenizer.reply(tokens, question.style.stop).text)
        else:
            done[pair] = Rollout(route, verdict, scores[0].logprob, scores[0].margin)
    return [done[settled.get(pair, pair)] for pair in pairs]


def _request(question: Question, route: Route | Policy) -> Request:
    return Request(question.prompt, route, question.continuations)


def _job(question: Question, route: Route | Policy, tokenizer: Tokenizer, outputs: bool) -> Job:
    style = question.style
    if outputs:
        has_ended = functools.partial(tokenizer.has_ended, stop=style.stop)
        return Job(Request(question.prompt, route), style.max_new_tokens, has_ended)
    is_settled = functools.partial(_is_settled, question, tokenizer)
    return Job(_request(question, route), style.max_new_tokens, is_settled)


def _rank(question: Question, scored: Scored, outputs: bool) -> Rollout:
    logprobs = np.array([choice.logprob for choice in scored.scores])
    gold, best = LETTERS.index(question.example.answer), int(logprobs.argmax())
    verdict = Verdict.CORRECT if best == gold else Verdict.WRONG
    among_choices = float(logprobs[gold] - np.logaddexp.reduce(logprobs))
    margin = float(logprobs[gold] - np.delete(logprobs, gold).max())
    return Rollout(scored.route, verdict, among_choices, margin, question.example.choices[best] if outputs else None)


def _verify(question: Question, scored: Scored, tokenizer: Tokenizer) -> Rollout | None:
    """Greedy decoding follows the gold tokens up to its first other choice. Often that much settles it."""
    (draft,), (gold,) = scored.scores, question.continuations
    for count in range(1, min(len(gold), question.style.max_new_tokens) + 1):
        tokens = draft.greedy[:count]
        if tokens[-1] == gold[count - 1] and count < len(gold) and tokens[-1] not in tokenizer.stop_tokens:
            continue
        if _is_settled(question, tokenizer, tokens):
            return Rollout(scored.route, _grade(question, tokenizer, tokens), draft.logprob, draft.margin)
        break
    return None


def _is_settled(question: Question, tokenizer: Tokenizer, tokens: Sequence[int]) -> bool:
    style = question.style
    assert style.grader
    reply = tokenizer.reply(tokens, style.stop)
    if reply.ended_by != "length":
        return True
    # The text's tail may yet turn out to be the start of a stop string, and be cut off.
    if any(reply.text.endswith(string[:size]) for string in style.stop for size in range(1, len(string))):
        return False
    return style.grader.is_settled(reply.text, question.example.answer)


def _grade(question: Question, tokenizer: Tokenizer, tokens: Sequence[int]) -> Verdict:
    assert question.style.grader
    reply = tokenizer.reply(tokens, question.style.stop)
    verdict = question.style.grader.grade(reply, question.example.answer)
    abandoned = verdict == Verdict.TRUNCATED and len(tokens) < question.style.max_new_tokens
    return Verdict.WRONG if abandoned else verdict
