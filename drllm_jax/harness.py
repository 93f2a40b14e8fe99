"""The `drllm` model for lm-evaluation-harness. `python -m drllm_jax.harness` is lm-eval's own command.

It encodes, stops and decodes as lm-eval's `hf` model does, so that the two give the same scores.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import lm_eval.models  # noqa: F401  (lm-eval loads its own models only while none is registered)
import numpy as np
import tqdm
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from drllm_jax.engine import generation
from drllm_jax.engine.sampling import Sampling
from drllm_jax.errors import InputError, plain_errors
from drllm_jax.lm import RoutedLM
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan
from drllm_jax.tasks.tokenizer import Tokens

# Distinct contexts between two updates of the progress bar.
_CONTEXTS = 256


class Scoring(NamedTuple):
    context: Tokens  # what the policy sees
    prompt: Tokens  # the same, less any white space that moved to the continuation
    continuation: Tokens


class Writing(NamedTuple):
    context: Tokens
    stop: tuple[str, ...]
    max_new_tokens: int
    sampling: Sampling


@register_model("drllm")
class HarnessLM(TemplateLM):
    """`run=WORKDIR`, or `pretrained=NAME` for a stock model or an export.

    Batches size themselves, JAX picks the device, and no model's own code is ever run. So the last four
    arguments, which lm-eval's command passes on, change nothing.
    """

    def __init__(
        self,
        run: str | None = None,
        pretrained: str | RoutedLM | None = None,
        dtype: str | None = None,
        routers: str = "routed",
        max_length: int | None = None,
        seed: int = 0,
        revision: str = "",
        base: str | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
        trust_remote_code: Any = None,
        **unknown: Any,
    ):
        super().__init__()
        if unknown:
            raise InputError(f"the drllm model does not take the --model_args {', '.join(unknown)}")
        if (run is None) == (pretrained is None):
            raise InputError("give --model_args either run=WORKDIR or pretrained=NAME")
        if isinstance(pretrained, RoutedLM):
            self.lm = pretrained
        elif run is None:
            self.lm = RoutedLM.from_pretrained(
                str(pretrained), dtype=dtype or "auto", revision=str(revision), base=base
            )
        else:
            self.lm = RoutedLM.from_run(str(run), dtype=dtype, routers=routers, base=base)
        self.max_length = min(max_length or self.lm.replicas.spec.context, self.lm.replicas.spec.context)
        self.tokenizer = self.lm.tokenizer.hf
        self._add_bos, self._prefix = add_bos_token, prefix_token_id
        # A policy was fitted to prompts with thinking off. A stock model keeps its template's default.
        self._chat_settings = ({} if self.lm.policy else {"enable_thinking": None}) | (chat_template_args or {})
        if enable_thinking is not None:
            self._chat_settings["enable_thinking"] = enable_thinking
        self._think_end = int(str(think_end_token)) if str(think_end_token).isdigit() else think_end_token
        self._seeds = np.random.default_rng(seed)
        # A context comes once for each of its choices.
        self._encode = functools.lru_cache(maxsize=16)(self._encode_anew)
        self.depths: list[int] = []

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        candidates = (self._prefix, self.tokenizer.bos_token_id, self.eot_token_id)
        return next(token for token in candidates if token is not None)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return list(self._encode(string, add_special_tokens))

    def _encode_anew(self, string: str, special: bool | None) -> list[int]:
        if special is None:
            special = self._add_bos is not False and not string.startswith(self._decode([self.prefix_token_id]))
        tokens = self.tokenizer.encode(string, add_special_tokens=special, verbose=False)
        opening = [self.tokenizer.bos_token_id] if special and self._add_bos and self.tokenizer.bos_token else []
        return tokens if tokens[: len(opening)] == opening else opening + tokens

    def _decode(self, tokens: Sequence[int], *, special: bool = True) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=not special)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results = self._run(self.score, list(itertools.starmap(self._scoring, requests)))
        return self._answer("loglikelihood", [texts for texts, _, _ in requests], results)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [self._windows(*request.args) for request in requests]
        scores = iter(self._run(self.score, [window for windows in texts for window in windows]))
        totals = [sum(next(scores)[0] for _ in windows) for windows in texts]
        return self._answer("loglikelihood_rolling", [request.args for request in requests], totals)

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        texts = self._run(self.write, [self._writing(*request.args) for request in requests])
        return self._answer("generate_until", [request.args for request in requests], texts)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        settings: dict[str, Any] = {"continued": not add_generation_prompt, **self._chat_settings}
        try:
            return self.lm.tokenizer.chat(chat_history, **settings)
        except InputError:  # some templates refuse a system message
            return self.lm.tokenizer.chat([turn for turn in chat_history if turn["role"] != "system"], **settings)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.get_chat_template() if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return self.lm.replicas.source.name.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval adds this to the `config` of its results."""
        mean = sum(self.depths) / len(self.depths) if self.depths else None
        return {"mean_layers": mean, "dense_layers": self.lm.num_layers, "model_dtype": self.lm.replicas.dtype.name}

    def score(self, pairs: list[Scoring], plans: list[Plan] | None = None) -> list[tuple[Any, Route]]:
        if plans is None and any(pair.context != pair.prompt for pair in pairs):
            plans = self.lm.plans([pair.context for pair in pairs])
        scored = self.lm.score_in_detail([pair.prompt for pair in pairs], [pair.continuation for pair in pairs], plans)
        return [((logprob, is_greedy), route) for logprob, is_greedy, route in scored]

    def write(self, writings: list[Writing], plans: list[Plan] | None = None) -> list[tuple[Any, Route]]:
        requests = self.lm.requests([writing.context for writing in writings], plans)
        jobs = [
            generation.Job(request, one.max_new_tokens, self._stopper(one.stop), int(self._seeds.integers(2**31)))
            for request, one in zip(requests, writings, strict=True)
        ]
        replies: dict[int, generation.Reply] = {}
        for sampling in dict.fromkeys(writing.sampling for writing in writings):
            rows = [row for row, writing in enumerate(writings) if writing.sampling == sampling]
            generate = functools.partial(generation.generate, sampling=sampling)
            replies.update(zip(rows, self.lm.replicas.split(generate, [jobs[row] for row in rows]), strict=True))
        return [
            (self._text(replies[row].tokens, one.stop), replies[row].plan.route) for row, one in enumerate(writings)
        ]

    def _stopper(self, stop: Sequence[str]) -> Callable[[list[int]], bool]:
        """`hf` looks for each stop string among two more tokens than it has itself, special ones included."""
        lookbacks = [(string, len(self._encode(string, False)) + 2) for string in stop]
        ends = self.lm.tokenizer.stop_tokens
        return lambda tokens: tokens[-1] in ends or any(one in self._decode(tokens[-size:]) for one, size in lookbacks)

    def _text(self, tokens: list[int], stop: Sequence[str]) -> str:
        if isinstance(self._think_end, int):
            start = max((index + 1 for index, token in enumerate(tokens) if token == self._think_end), default=0)
            return postprocess_generated_text(self._decode(tokens[start:], special=False).lstrip(), list(stop), None)
        return postprocess_generated_text(self._decode(tokens, special=False), list(stop), self._think_end)

    def _run(self, work: Callable[[list[Any]], list[tuple[Any, Route]]], items: Sequence[Any]) -> list[Any]:
        """Works through the items by context, so that those which share tokens share a batch."""
        by_context: dict[Hashable, list[int]] = {}
        for index in sorted(range(len(items)), key=lambda index: items[index].context):
            by_context.setdefault(items[index].context, []).append(index)
        groups = list(by_context.values())
        results: dict[int, tuple[Any, Route]] = {}
        step = _CONTEXTS * len(self.lm.replicas.meshes)
        with tqdm.tqdm(total=len(items), desc="drllm", unit="request") as bar:
            for start in range(0, len(groups), step):
                indices = [index for group in groups[start : start + step] for index in group]
                results.update(zip(indices, work([items[index] for index in indices]), strict=True))
                bar.update(len(indices))
        self.depths += [sum(results[group[0]][1]) for group in groups]
        return [results[index][0] for index in range(len(items))]

    def _answer(self, kind: str, arguments: Sequence[Any], results: list[Any]) -> list[Any]:
        for args, result in zip(arguments, results, strict=True):
            self.cache_hook.add_partial(kind, args, result)
        return results

    def _scoring(self, texts: tuple[str, str], prompt: list[int], continuation: list[int]) -> Scoring:
        """lm-eval scores a context's trailing white space with the continuation. The policy still sees it."""
        context, head = texts[0], texts[0].rstrip()
        # `hf` fails where either side is left with no token, as when one token spans the join.
        prompt = prompt or [self.prefix_token_id]
        tokens = continuation or self.lm.tokenizer.encode_after(head, context[len(head) :] + texts[1])
        if (room := self.max_length + 1 - len(tokens)) < 1:
            raise InputError(f"a continuation of {len(tokens)} tokens is past max_length={self.max_length}")
        seen = prompt[-room:] if head == context else self.tok_encode(context)[-self.max_length :]
        return Scoring(tuple(seen), tuple(prompt[-room:]), tuple(tokens))

    def _windows(self, text: str) -> list[Scoring]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1)
        return [Scoring(tuple(seen), tuple(seen), tuple(rest)) for seen, rest in map(make_disjoint_window, windows)]

    def _writing(self, context: str, options: dict[str, Any]) -> Writing:
        options = dict(normalize_gen_kwargs(options, 256))
        stop = tuple(filter(None, handle_stop_sequences(options.pop("until"), self.tokenizer.eos_token)))
        limit, total = options.pop("max_gen_toks"), options.pop("max_length", None)
        sampling = Sampling(float(options.pop("temperature", 0.0)), options.pop("top_k", 0), options.pop("top_p", 1.0))
        if unknown := [name for name, value in options.items() if name != "do_sample" and value not in (1, None)]:
            raise InputError(f"the drllm model does not support the generation settings {unknown}")
        tokens = self.tok_encode(context) or [self.prefix_token_id]
        # A limit as large as the whole context, such as AIME's, gets the room that the prompt leaves.
        limit = limit if limit < self.max_length else max(self.max_length - len(tokens), 1)
        tokens = tokens[limit - self.max_length :]
        limit = limit if total is None else max(min(total, self.max_length) - len(tokens), 0)
        return Writing(tuple(tokens), stop, limit, sampling)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    with plain_errors():
        cli_evaluate()
