"""`RoutedLM`: a frozen language model whose layers are skipped, executed or repeated for each prompt."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from drllm_jax import routes as route_ops
from drllm_jax.errors import InputError
from drllm_jax.evaluate.shipped import Selection
from drllm_jax.export import folder as exports
from drllm_jax.inference import generation, scoring
from drllm_jax.inference.replicas import Replicas
from drllm_jax.inference.sampling import Sampling
from drllm_jax.inference.wave import Request
from drllm_jax.model.router import Policy
from drllm_jax.model.source import Source
from drllm_jax.routes import Route
from drllm_jax.storage import Folder
from drllm_jax.tasks.prompts import Prompt, Tokenizer, Tokens

Routes = Sequence[Iterable[Any]] | None


@dataclasses.dataclass(frozen=True)
class Generation:
    text: str  # without the stop token or stop string
    token_ids: list[int]  # ends with the stop token, if one came
    route: Route
    ended_by: str  # "eos", "stop" or "length"


class RoutedLM:
    """A prompt is text, token ids or chat messages. `routes`, one for each prompt, override the routers."""

    def __init__(self, replicas: Replicas, policy: Policy | None = None):
        self.replicas, self.policy = replicas, policy
        self.num_layers = replicas.spec.num_layers
        _ = replicas.decoders

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        dtype: str = "auto",
        revision: str = "",
        base: str | None = None,
        mesh: tuple[int, int] = (0, 0),
    ) -> Self:
        """Opens a stock model, which runs dense, or any export, from a folder or the hub.

        `base` says where a routers-only export's base model is now. `mesh` is (data, model); 0 is automatic.
        """
        source = Source(os.fspath(name), revision)
        if (exported := exports.read(source)) is None:
            return cls(Replicas(source, dtype, *mesh))
        policy, notes = exported
        if "base" in notes:  # the export holds its base model
            return cls(Replicas(source, dtype, *mesh), policy)
        return cls._with_base(notes["model"], base, policy, dtype, mesh)

    @classmethod
    def from_run(
        cls,
        workdir: str | os.PathLike[str],
        *,
        dtype: str | None = None,
        routers: str = "routed",
        base: str | None = None,
        mesh: tuple[int, int] = (0, 0),
    ) -> Self:
        """Opens a run's model with what it shipped, or with the candidate `paper`, `value` or `fixed`."""
        selection = Selection.read(Folder(workdir))
        policy = selection.load(Folder(workdir), routers).policy
        return cls._with_base(selection.model, base, policy, dtype or selection.model["dtype"], mesh)

    @classmethod
    def _with_base(
        cls, model: dict[str, str], base: str | None, policy: Policy, dtype: str, mesh: tuple[int, int]
    ) -> Self:
        source = Source(os.fspath(base)) if base else Source(model["name"], model["revision"])
        replicas = Replicas(source, dtype, *mesh)
        if replicas.fingerprint != model["fingerprint"]:
            raise InputError(
                f"these routers were made for another model: {source.name} differs from {model['name']} "
                "as it was when they were trained"
            )
        return cls(replicas, policy)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.replicas.tokenizer

    def route(self, prompts: Sequence[Prompt]) -> list[Route]:
        """One tuple of counts for each prompt: 0 skips a layer, 1 executes it, 2 repeats it."""
        requests = self._requests(prompts, None)
        return self.replicas.split(scoring.decide_routes, requests)

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int | Sequence[int] = 32,
        routes: Routes = None,
        *,
        stop: str | Sequence[str] | Sequence[Sequence[str]] = (),
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[Generation]:
        """Greedy unless `temperature` is above 0. `max_new_tokens` and `stop` may be given for each prompt."""
        requests, sampling = self._requests(prompts, routes), Sampling(temperature, top_k, top_p)
        shared = isinstance(stop, str) or all(isinstance(string, str) for string in stop)
        stops: list[Any] = [stop] * len(requests) if shared else list(stop)
        stops = [[string for string in ([one] if isinstance(one, str) else one) if string] for one in stops]
        limits: Any = max_new_tokens if isinstance(max_new_tokens, Iterable) else [max_new_tokens] * len(requests)
        _require_one_each(requests, stop=stops, max_new_tokens=limits)
        streams = np.random.default_rng(seed).integers(2**31, size=len(requests))
        jobs = []
        for request, limit, strings, stream in zip(requests, limits, stops, streams, strict=True):
            if not isinstance(limit, numbers.Integral) or int(limit) < 0:
                raise InputError(f"max_new_tokens must be a whole number from 0 up, not {limit!r}")
            self._require_room(len(request.prompt) + int(limit))
            has_ended = functools.partial(self.tokenizer.has_ended, stop=strings)
            jobs.append(generation.Job(request, int(limit), has_ended, int(stream)))
        results = self.replicas.split(functools.partial(generation.generate, sampling=sampling), jobs)
        replies = [self.tokenizer.reply(result.tokens, one) for result, one in zip(results, stops, strict=True)]
        return [
            Generation(reply.text, result.tokens, result.route, reply.ended_by)
            for result, reply in zip(results, replies, strict=True)
        ]

    def score(
        self, prompts: Sequence[Prompt], continuations: Sequence[str | Sequence[int]], routes: Routes = None
    ) -> list[float]:
        """Each continuation's summed log-probability. Routers see its prompt alone."""
        return [logprob for logprob, _, _ in self.score_in_detail(prompts, continuations, routes)]

    def score_in_detail(
        self, prompts: Sequence[Prompt], continuations: Sequence[str | Sequence[int]], routes: Routes = None
    ) -> list[tuple[float, bool, Route]]:
        """For each pair: the log-probability, whether greedy decoding gives the continuation, and the route."""
        requests = self._requests(prompts, routes)
        _require_one_each(requests, continuations=continuations)
        # The continuations of one prompt form one request, and so share one routing decision.
        grouped: dict[Request, dict[Tokens, None]] = {}
        pairs = []
        for prompt, request, continuation in zip(prompts, requests, continuations, strict=True):
            if isinstance(continuation, str):
                context = (
                    prompt if isinstance(prompt, str) else self.tokenizer.decode(request.prompt[-32:], special=True)
                )
                tokens = self.tokenizer.encode_after(context, continuation)
            else:
                tokens = self.tokenizer.encode(continuation)
            self._require_vocabulary(tokens)
            self._require_room(len(request.prompt) + len(tokens) - 1)
            grouped.setdefault(request, {})[tokens] = None
            pairs.append((request, tokens))
        order = sorted(grouped, key=lambda request: request.prompt)
        merged = [request._replace(continuations=tuple(grouped[request])) for request in order]
        found = {
            (request, tokens): (score.logprob, score.greedy == tokens, scored.route)
            for request, scored in zip(order, self.replicas.split(scoring.score, merged), strict=True)
            for tokens, score in zip(grouped[request], scored.scores, strict=True)
        }
        return [found[pair] for pair in pairs]

    def _requests(self, prompts: Sequence[Prompt], routes: Routes) -> list[Request]:
        if isinstance(prompts, str) or not all(isinstance(p, Sequence | np.ndarray) for p in prompts):
            raise InputError("pass a list of prompts, also when there is only one")
        encode_text = functools.cache(self.tokenizer.encode)
        encoded = [encode_text(p) if isinstance(p, str) else self.tokenizer.encode(p) for p in prompts]
        for index, tokens in enumerate(encoded):
            if not tokens:
                raise InputError(f"prompt {index} is empty")
            self._require_vocabulary(tokens)
            self._require_room(len(tokens))
        if routes is None:
            return [Request(tokens, self.policy or route_ops.dense(self.num_layers)) for tokens in encoded]
        _require_one_each(encoded, routes=routes)
        parsed = [route_ops.parse(route, self.num_layers) for route in routes]
        return [Request(tokens, route) for tokens, route in zip(encoded, parsed, strict=True)]

    def _require_vocabulary(self, tokens: Tokens) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.replicas.spec.vocab:
            raise InputError(f"token ids must lie between 0 and {self.replicas.spec.vocab - 1}")

    def _require_room(self, tokens: int) -> None:
        if tokens > self.replicas.spec.context:
            raise InputError(f"{tokens} tokens are past the model's context of {self.replicas.spec.context}")


def _require_one_each(prompts: Sequence[Any], **given: Sequence[Any]) -> None:
    for name, values in given.items():
        if isinstance(values, str) or len(values) != len(prompts):
            raise InputError(f"{name} must be a list with one entry for each of the {len(prompts)} prompts")
