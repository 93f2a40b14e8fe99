"""Runs and grades many (question, plan) pairs together."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from drllm_jax import routes
from drllm_jax.engine import generation, prefill, scoring
from drllm_jax.engine.core import Engine, Request
from drllm_jax.engine.generation import Job, Reply
from drllm_jax.engine.scoring import Scored
from drllm_jax.engine.workspace import Workspace
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.tasks.graders import Verdict
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import letter
from drllm_jax.tasks.tokenizer import Tokenizer, Tokens

Pair = tuple[Question, Plan | Policy]


class Rollout(NamedTuple):
    route: Route
    verdict: Verdict
    # Where options are ranked, both are among the options. A reply decoded in full has neither.
    gold_logprob: float | None = None
    gold_margin: float | None = None
    output: str | None = None
    gates: str = ""  # the plan's `gates_identity`
    logprobs: tuple[float, ...] | None = None  # of each option, if asked for

    @property
    def correct(self) -> bool:
        return self.verdict == Verdict.CORRECT

    @property
    def soft_reward(self) -> float:
        """The root of the gold answer's probability, since a near miss says more about a route than a 0.

        The gold reply is only one way to be right, so the verdict has the last word: a right reply counts as at
        least an even chance, and a wrong one as at most that. A softened margin would not do instead: it rewards
        routes that merely flatten the logits.
        """
        if self.gold_logprob is None:
            return float(self.correct)
        chance = math.exp(self.gold_logprob)
        if self.correct:
            return math.sqrt(max(chance, 0.5))
        # A reply that spells out the gold one and is still wrong is no near miss.
        return 0.0 if (self.gold_margin or 0) > 0 else math.sqrt(min(chance, 0.5))

    def to_json(self) -> dict[str, Any]:
        written = {"route": routes.to_digits(self.route), "gates": self.gates or None, "correct": self.correct}
        return {name: value for name, value in (self._asdict() | written).items() if value is not None}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        return cls(
            _parse_route(record["route"]),
            Verdict(record["verdict"]),
            record.get("gold_logprob"),
            record.get("gold_margin"),
            record.get("output"),
            record.get("gates", ""),
            tuple(record["logprobs"]) if "logprobs" in record else None,
        )


_parse_route = functools.lru_cache(maxsize=4096)(routes.parse)


class Played(NamedTuple):
    rollout: Rollout
    reply: Tokens = ()  # as far as it was followed


def roll_out(
    engine: Engine, tokenizer: Tokenizer, pairs: Sequence[Pair], *, outputs: bool = False, logprobs: bool = False
) -> list[Rollout]:
    """Each rollout is right or wrong exactly as plain greedy decoding, or scoring every option, would find.

    With `outputs`, replies are decoded to their end and kept. Without, a reply is followed only until its verdict
    is settled, and the gold answer is scored. `logprobs` keeps the log-probability of every option.
    """
    planned = _planned(engine, pairs)
    found = play(engine, tokenizer, planned, outputs=outputs, logprobs=logprobs)
    return [found[pair].rollout for pair in planned]


def play(
    engine: Engine,
    tokenizer: Tokenizer,
    pairs: Sequence[Pair],
    *,
    outputs: bool = False,
    logprobs: bool = False,
    space: Workspace | None = None,
    drafts: Mapping[Pair, Tokens] | None = None,
) -> dict[Pair, Played]:
    """`roll_out` for a caller that comes back: `space` keeps its passes, and `drafts` are replies to expect."""
    distinct, found = list(dict.fromkeys(pairs)), {}

    labelled = [pair for pair in distinct if pair[0].style.kind == "labels" and outputs and not logprobs]
    for pair, (plan, best) in zip(labelled, scoring.likeliest(engine, list(map(request, labelled))), strict=True):
        verdict = Verdict.CORRECT if best in _right_options(pair[0]) else Verdict.WRONG
        found[pair] = Played(Rollout(plan.route, verdict, output=pair[0].options[best], gates=plan.gates_identity))

    def needs_one_pass(question: Question) -> bool:
        return question.style.grader is None or (question.style.grader.follows_gold and not outputs)

    single = [pair for pair in distinct if pair not in found and needs_one_pass(pair[0])]
    for pair, scored in zip(single, scoring.score(engine, list(map(request, single)), space), strict=True):
        if pair[0].style.kind == "text":
            found[pair] = Played(_rollout(scored.plan, Verdict.CORRECT, scored.scores))
        elif pair[0].style.grader is None:
            found[pair] = Played(_ranked(pair[0], scored, outputs=outputs, logprobs=logprobs))
        else:
            # Greedy decoding follows the gold tokens up to its first other choice. Often that much settles it.
            reply = Reply(_job(pair, tokenizer, outputs=False), 0, 0, *scored)
            reply.accept(scored.scores[0].greedy, pair[0].continuations[0])
            if reply.is_done:
                found[pair] = _graded(pair[0], tokenizer, reply, outputs=False)

    decoded = [pair for pair in distinct if pair not in found]
    jobs = [_job(pair, tokenizer, outputs=outputs)._replace(expected=(drafts or {}).get(pair, ())) for pair in decoded]
    for pair, reply in zip(decoded, generation.generate(engine, jobs, space=space), strict=True):
        found[pair] = _graded(pair[0], tokenizer, reply, outputs=outputs)
    return found


def request(pair: Pair) -> Request:
    return Request(pair[0].prompt, pair[1], pair[0].continuations)


def _planned(engine: Engine, pairs: Sequence[Pair]) -> list[Pair]:
    """Where several policies meet a question, they decide first, so that those which agree decode it only once."""
    methods: dict[Question, set[Plan | Policy]] = {}
    for question, method in pairs:
        methods.setdefault(question, set()).add(method)
    contested: list[Pair] = [
        (question, method)
        for question, method in dict.fromkeys(pairs)
        if isinstance(method, Policy) and question.style.grader and len(methods[question]) > 1
    ]
    plans: dict[Pair, Plan | Policy] = dict(
        zip(contested, prefill.decide(engine, list(map(request, contested))), strict=True)
    )
    return [(pair[0], plans.get(pair, pair[1])) for pair in pairs]


def _rollout(plan: Plan, verdict: Verdict, scores: Sequence[scoring.Score]) -> Rollout:
    logprob, margin = (scores[0].logprob, scores[0].margin) if scores else (None, None)
    return Rollout(plan.route, verdict, logprob, margin, gates=plan.gates_identity)


def _right_options(question: Question) -> list[int]:
    """The gold option, the other accepted ones, and any that reads the same as one of those."""
    options = question.continuations
    names = question.style.labels or map(letter, range(len(options)))
    right = {tokens for name, tokens in zip(names, options, strict=True) if name in question.example.accepted}
    right.add(options[question.gold])
    return [index for index, tokens in enumerate(options) if tokens in right]


def _ranked(question: Question, scored: Scored, *, outputs: bool, logprobs: bool) -> Rollout:
    sums, right = np.array([option.logprob for option in scored.scores]), _right_options(question)
    best, wrong = int(sums.argmax()), np.delete(sums, right)
    return Rollout(
        scored.plan.route,
        Verdict.CORRECT if best in right else Verdict.WRONG,
        gold_logprob=float(np.logaddexp.reduce(sums[right]) - np.logaddexp.reduce(sums)),
        gold_margin=float(sums[right].max() - wrong.max()) if len(wrong) else None,
        output=question.options[best] if outputs else None,
        gates=scored.plan.gates_identity,
        logprobs=tuple(sums.tolist()) if logprobs else None,
    )


def _job(pair: Pair, tokenizer: Tokenizer, *, outputs: bool) -> Job:
    question, method = pair
    limit = question.style.max_new_tokens
    if outputs:
        return Job(Request(question.prompt, method), limit, functools.partial(_has_ended, question, tokenizer))
    return Job(request(pair), limit, functools.partial(_is_settled, question, tokenizer))


def _answers(question: Question) -> tuple[str, ...]:
    return (question.example.answer, *question.example.accepted)


def _has_ended(question: Question, tokenizer: Tokenizer, tokens: Sequence[int]) -> bool:
    return tokenizer.has_ended(tokens, question.style.stop, after_text=True)


def _is_settled(question: Question, tokenizer: Tokenizer, tokens: Sequence[int]) -> bool:
    if _has_ended(question, tokenizer, tokens):
        return True
    grader, opening = question.style.grader, tokenizer.settled(tokens, question.style.stop, after_text=True)
    assert grader
    return all(grader.is_settled(opening, answer) for answer in _answers(question))


def _graded(question: Question, tokenizer: Tokenizer, written: Reply, *, outputs: bool) -> Played:
    grader, reply = question.style.grader, tokenizer.reply(written.tokens, question.style.stop, after_text=True)
    assert grader
    verdicts = [grader.grade(reply, answer) for answer in _answers(question)]
    verdict = next((one for one in (Verdict.CORRECT, Verdict.TIMED_OUT) if one in verdicts), verdicts[0])
    if verdict == Verdict.TRUNCATED and written.room:  # given up, since it could no longer be right
        verdict = Verdict.WRONG
    rollout = _rollout(written.plan, verdict, written.scores)
    return Played(rollout._replace(output=reply.text if outputs else None), tuple(written.tokens))
