"""`RoutedLM`: a frozen language model whose layers are skipped, executed, repeated or gated for each prompt."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from drllm_jax import routes as route_ops
from drllm_jax.engine import generation, prefill, scoring
from drllm_jax.engine.core import Request
from drllm_jax.engine.replicas import Replicas
from drllm_jax.engine.sampling import Sampling
from drllm_jax.errors import InputError
from drllm_jax.export import folder as exports
from drllm_jax.model.source import Source
from drllm_jax.model.transformer import Transformer
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.storage import Folder
from drllm_jax.store import shipped
from drllm_jax.tasks.prompts import Question, ask_all
from drllm_jax.tasks.task import Example, Style
from drllm_jax.tasks.tokenizer import Prompt, Tokenizer, Tokens

Routes = Iterable[Iterable[Any] | Plan] | None
Stop = str | Iterable[str] | None


@dataclasses.dataclass(frozen=True)
class Generation:
    text: str  # without the stop token or stop string
    token_ids: list[int]  # ends with the stop token, if one came
    route: Route
    ended_by: str  # "eos", "stop" or "length"


class RoutedLM:
    """A prompt is text, token ids or chat messages.

    `routes`, one for each prompt, override the whole policy, gates included. So all ones is the base model.
    """

    def __init__(self, replicas: Replicas, policy: Policy | None = None, prompts: Mapping[str, Any] | None = None):
        """`prompts` holds each task's style, as a run saves it."""
        self.replicas, self.policy, self.prompts = replicas, policy, prompts or {}
        self.num_layers = replicas.spec.num_layers
        _ = replicas.engines

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: str = "auto",
        revision: str = "",
        base: str | os.PathLike[str] | None = None,
        mesh: tuple[int, int] = (0, 0),
    ) -> Self:
        """Opens a stock model, which runs dense, or any export, from a folder or the hub.

        `base` says where a routers-only export's base model is now. `mesh` is (data, model); 0 is automatic.
        """
        source = Source(os.fspath(name), revision)
        policy, notes = exports.read(source) or (None, {})
        if "model" in notes:
            return cls(_base_model(notes["model"], base, dtype, mesh), policy, notes.get("prompts"))
        return cls(Replicas(source, dtype, *mesh), policy, notes.get("prompts"))

    @classmethod
    def from_run(
        cls,
        workdir: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        routers: str = "routed",
        base: str | os.PathLike[str] | None = None,
        mesh: tuple[int, int] = (0, 0),
    ) -> Self:
        """Opens a run's model with what it shipped, or with any candidate that it fitted, such as `gates`."""
        selection = shipped.Selection.read(Folder(workdir))
        policy = selection.load(Folder(workdir), routers).policy
        replicas = _base_model(selection.model, base, dtype or selection.model["dtype"], mesh)
        return cls(replicas, policy, selection.prompts)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.replicas.tokenizer

    @functools.cached_property
    def model(self) -> Transformer:
        """The Flax NNX module, with the policy. It shares the first replica's weights."""
        return self.replicas.engines[0].model.with_policy(self.policy)

    def style(self, task: str | None = None) -> Style:
        """How the run asked one of its tasks. Default: its first."""
        if not self.prompts:
            raise InputError(f"{self.replicas.source.name} comes with no task; open a run or an export")
        if (saved := self.prompts.get(task or next(iter(self.prompts)))) is None:
            raise InputError(f"the task must be one of {', '.join(self.prompts)}, not {task!r}")
        return Style.from_json(saved)

    def route(self, prompts: Iterable[Prompt]) -> list[Route]:
        """One tuple of counts for each prompt: 0 skips a layer, 1 executes it, 2 repeats it."""
        return [plan.route for plan in self.plans(prompts)]

    def plans(self, prompts: Iterable[Prompt]) -> list[Plan]:
        """Each prompt's route together with its gates. `routes=` accepts these too."""
        return self.replicas.split(prefill.decide, self.requests(prompts))

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int | Iterable[int] = 32,
        routes: Routes = None,
        *,
        stop: Stop | Iterable[Stop] = (),
        after_text: bool = False,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[Generation]:
        """Greedy unless `temperature` is above 0. `max_new_tokens` and `stop` may be given for each prompt.

        With `after_text`, as in a run, a stop string does not count in the white space that opens a reply.
        """
        requests, sampling = self.requests(prompts, routes), Sampling(temperature, top_k, top_p)
        stops = _stops(stop, len(requests))
        jobs = self._jobs(requests, max_new_tokens, stops, after_text, seed)
        written = self.replicas.split(functools.partial(generation.generate, sampling=sampling), jobs)
        generations = []
        for one, strings in zip(written, stops, strict=True):
            reply = self.tokenizer.reply(one.tokens, strings, after_text=after_text)
            generations.append(Generation(reply.text, one.tokens, one.plan.route, reply.ended_by))
        return generations

    def stream(
        self,
        prompt: Prompt,
        max_new_tokens: int = 32,
        route: Iterable[Any] | Plan | None = None,
        *,
        stop: Stop = (),
        after_text: bool = False,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[str]:
        """One prompt's reply as it is written. The pieces join to `generate`'s text."""
        requests, stops = self.requests([prompt], None if route is None else [route]), _stops(stop, 1)
        jobs = self._jobs(requests, max_new_tokens, stops, after_text, seed)
        steps = generation.steps(self.replicas.engines[0], jobs, Sampling(temperature, top_k, top_p))
        return self._pieces(steps, stops[0], after_text)

    def _pieces(self, steps: Iterator[list[generation.Reply]], stop: Sequence[str], after_text: bool) -> Iterator[str]:
        sent = 0
        for (reply,) in steps:
            if reply.is_done:
                text = self.tokenizer.reply(reply.tokens, stop, after_text=after_text).text
            else:
                text = self.tokenizer.settled(reply.tokens, stop, after_text=after_text)
            if len(text) > sent:
                yield text[sent:]
                sent = len(text)

    def classify(self, texts: Iterable[str], routes: Routes = None, *, task: str | None = None) -> list[str]:
        """The likeliest of the run's labels for each text, asked through the run's template."""
        style = self.style(task)
        if style.kind != "labels":
            raise InputError("this run's task has no fixed label set; use `generate` or `score`")
        texts = _listed(texts, "texts")
        if wrong := [text for text in texts if not isinstance(text, str)]:
            raise InputError(f"classify takes text, not {str(wrong[0])[:80]}")
        return self.likeliest(ask_all("", [Example("", text, "") for text in texts], style, self.tokenizer), routes)

    def likeliest(self, questions: Sequence[Question], routes: Routes = None) -> list[str]:
        """Each question's likeliest label or choice, found as a run's evaluation finds it."""
        requests = [
            request._replace(continuations=question.continuations)
            for question, request in zip(questions, self.requests([q.prompt for q in questions], routes), strict=True)
        ]
        for request in requests:
            self._require_room(len(request.prompt) + max(map(len, request.continuations)) - 1)
        found = self.replicas.split(scoring.likeliest, requests)
        return [question.options[index] for question, (_, index) in zip(questions, found, strict=True)]

    def score(
        self, prompts: Iterable[Prompt], continuations: Iterable[str | Sequence[int]], routes: Routes = None
    ) -> list[float]:
        """Each continuation's summed log-probability. The policy sees its prompt alone."""
        return [logprob for logprob, _, _ in self.score_in_detail(prompts, continuations, routes)]

    def score_in_detail(
        self, prompts: Iterable[Prompt], continuations: Iterable[str | Sequence[int]], routes: Routes = None
    ) -> list[tuple[float, bool, Route]]:
        """For each pair: the log-probability, whether greedy decoding gives the continuation, and the route."""
        prompts = [list(one) if isinstance(one, Iterator) else one for one in _listed(prompts, "prompts")]
        requests = self.requests(prompts, routes)
        # The continuations of one prompt form one request, and so share one routing decision.
        grouped: dict[Request, dict[Tokens, None]] = {}
        pairs = []
        continuations = _one_each(continuations, len(requests), "continuations")
        for prompt, request, continuation in zip(prompts, requests, continuations, strict=True):
            tokens = self._continuation(prompt, request.prompt, continuation)
            self._require_vocabulary(tokens)
            self._require_room(len(request.prompt) + len(tokens) - 1)
            grouped.setdefault(request, {})[tokens] = None
            pairs.append((request, tokens))
        order = sorted(grouped, key=lambda request: request.prompt)
        merged = [request._replace(continuations=tuple(grouped[request])) for request in order]
        found = {
            (request, tokens): (score.logprob, score.greedy == tokens, scored.plan.route)
            for request, scored in zip(order, self.replicas.split(scoring.score, merged), strict=True)
            for tokens, score in zip(grouped[request], scored.scores, strict=True)
        }
        return [found[pair] for pair in pairs]

    def requests(self, prompts: Iterable[Prompt], routes: Routes = None) -> list[Request]:
        """The prompts as the engine takes them, encoded and checked."""
        encode, encode_text = self.tokenizer.encode, functools.cache(self.tokenizer.encode)
        encoded = [encode_text(one) if isinstance(one, str) else encode(one) for one in _listed(prompts, "prompts")]
        for index, tokens in enumerate(encoded):
            if not tokens:
                raise InputError(f"prompt {index} is empty")
            self._require_vocabulary(tokens)
            self._require_room(len(tokens))
        if routes is None:
            return [Request(tokens, self.policy or Plan(route_ops.dense(self.num_layers))) for tokens in encoded]
        return [
            Request(tokens, route if isinstance(route, Plan) else Plan(route_ops.parse(route, self.num_layers)))
            for tokens, route in zip(encoded, _one_each(routes, len(encoded), "routes"), strict=True)
        ]

    def _continuation(self, prompt: Any, encoded: Tokens, continuation: str | Sequence[int]) -> Tokens:
        if not isinstance(continuation, str):
            return self.tokenizer.encode(continuation)
        if isinstance(prompt, str):
            return self.tokenizer.encode_after(prompt, continuation)
        if isinstance(next(iter(prompt)), Mapping):
            return self.tokenizer.chat_reply(prompt, continuation)[0]
        return self.tokenizer.encode_after(self.tokenizer.decode(encoded[-32:], special=True), continuation)

    def _jobs(
        self, requests: list[Request], limits: Any, stops: list[list[str]], after_text: bool, seed: int | None
    ) -> list[generation.Job]:
        limits = limits.tolist() if hasattr(limits, "tolist") else limits
        is_shared = isinstance(limits, str) or not isinstance(limits, Iterable)
        limits = [limits] * len(requests) if is_shared else _one_each(limits, len(requests), "max_new_tokens")
        streams = np.random.default_rng(seed).integers(2**31, size=len(requests))
        jobs = []
        for request, limit, strings, stream in zip(requests, limits, stops, streams, strict=True):
            if not isinstance(limit, numbers.Integral) or int(limit) < 0:
                raise InputError(f"max_new_tokens must be a whole number from 0 up, not {limit!r}")
            self._require_room(len(request.prompt) + int(limit))
            has_ended = functools.partial(self.tokenizer.has_ended, stop=strings, after_text=after_text)
            jobs.append(generation.Job(request, int(limit), has_ended, int(stream)))
        return jobs

    def _require_vocabulary(self, tokens: Tokens) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.replicas.spec.vocab:
            raise InputError(f"token ids must lie between 0 and {self.replicas.spec.vocab - 1}")

    def _require_room(self, tokens: int) -> None:
        if tokens > self.replicas.spec.context:
            raise InputError(f"{tokens} tokens are past the model's context of {self.replicas.spec.context}")


def _base_model(
    model: dict[str, str], moved_to: str | os.PathLike[str] | None, dtype: str, mesh: tuple[int, int]
) -> Replicas:
    source = Source(os.fspath(moved_to)) if moved_to else Source(model["name"], model["revision"])
    replicas = Replicas(source, dtype, *mesh)
    shipped.require_same_model(model, replicas)
    return replicas


def _listed(values: Any, name: str) -> list[Any]:
    """Reads an iterator once."""
    if not isinstance(values, str | bytes | Mapping) and isinstance(values, Iterable):
        values = list(values.tolist() if hasattr(values, "tolist") else values)
        if name != "prompts" or not any(isinstance(one, numbers.Integral | Mapping) for one in values):
            return values
    raise InputError(f"pass a list of {name}, also when there is only one")


def _one_each(values: Any, count: int, name: str) -> list[Any]:
    if len(values := _listed(values, name)) != count:
        raise InputError(f"{name} must be a list with one entry for each of the {count} prompts")
    return values


def _stops(stop: Any, count: int) -> list[list[str]]:
    """Each prompt's stop strings. A flat list of strings holds for all prompts."""

    def listed(given: Any) -> list[Any]:
        if given is None:
            return []
        return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]

    entries = listed(stop)
    is_shared = not any(one is None or (isinstance(one, Iterable) and not isinstance(one, str)) for one in entries)
    stops = [entries] * count if is_shared else list(map(listed, _one_each(entries, count, "stop")))
    if wrong := [one for strings in stops for one in strings if not isinstance(one, str)]:
        raise InputError(f"stop takes strings, not {wrong[0]!r}")
    return [list(filter(None, strings)) for strings in stops]
