"""The `drllm` model for lm-evaluation-harness. `python -m drllm_jax.harness` is lm-eval's own command."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import lm_eval.models  # noqa: F401  (lm-eval loads its own models only while none is registered)
import tqdm
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from drllm_jax.errors import InputError, plain_errors
from drllm_jax.lm import RoutedLM
from drllm_jax.routes import Route
from drllm_jax.tasks.prompts import Tokens

# Distinct contexts between two updates of the progress bar.
_CONTEXTS = 256


class Scoring(NamedTuple):
    context: Tokens  # what the routers see
    prompt: Tokens  # the same, less any white space that moved to the continuation
    continuation: Tokens


class Writing(NamedTuple):
    context: Tokens
    stop: tuple[str, ...]
    max_new_tokens: int
    sampling: tuple[float, int, float]  # temperature, top_k, top_p


@register_model("drllm")
class HarnessLM(LM):
    """`run=WORKDIR`, or `pretrained=NAME` for a stock model or an export. Batches size themselves."""

    def __init__(
        self,
        run: str | None = None,
        pretrained: str | RoutedLM | None = None,
        dtype: str | None = None,
        routers: str = "routed",
        max_length: int | None = None,
        seed: int = 0,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ):
        super().__init__()
        if (run is None) == (pretrained is None):
            raise InputError("give --model_args either run=WORKDIR or pretrained=NAME")
        if isinstance(pretrained, RoutedLM):
            self.lm = pretrained
        elif run is None:
            self.lm = RoutedLM.from_pretrained(str(pretrained), dtype=dtype or "auto")
        else:
            self.lm = RoutedLM.from_run(str(run), dtype=dtype, routers=routers)
        self.max_length = min(max_length or self.lm.replicas.spec.context, self.lm.replicas.spec.context)
        self.tokenizer = self.lm.tokenizer.hf
        self.eot_token_id = self.tokenizer.eos_token_id
        bos = self.tokenizer.bos_token_id
        self._nothing = (self.eot_token_id if bos is None else bos,)
        self._seeds = itertools.count(seed)
        self.depths: list[int] = []

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        pairs = [self._scoring(*request.args) for request in requests]
        return self._answer("loglikelihood", requests, self._run(self.score, pairs))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        texts = [
            [
                Scoring(tuple(context), tuple(context), tuple(continuation))
                for context, continuation in map(
                    make_disjoint_window,
                    get_rolling_token_windows(
                        list(self.lm.tokenizer.encode(text)), self._nothing[0], self.max_length, 1
                    ),
                )
            ]
            for (text,) in (request.args for request in requests)
        ]
        scores = iter(self._run(self.score, [window for windows in texts for window in windows]))
        return self._answer("loglikelihood_rolling", requests, [sum(next(scores)[0] for _ in w) for w in texts])

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        jobs = [self._writing(*request.args) for request in requests]
        return self._answer("generate_until", requests, self._run(self.write, jobs))

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return self.lm.tokenizer.chat(chat_history, continued=not add_generation_prompt)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.get_chat_template() if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        return self.lm.replicas.source.name.replace("/", "__")

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval adds this to the `config` of its results."""
        mean = sum(self.depths) / len(self.depths) if self.depths else None
        return {
            "mean_layers": mean,
            "dense_layers": self.lm.num_layers,
            "model_dtype": self.lm.replicas.dtype.name,
        }

    def score(self, pairs: list[Scoring], routes: list[Route] | None = None) -> list[tuple[Any, Route]]:
        if routes is None and any(pair.context != pair.prompt for pair in pairs):
            routes = self.lm.route([pair.context for pair in pairs])
        scored = self.lm.score_in_detail([pair.prompt for pair in pairs], [pair.continuation for pair in pairs], routes)
        return [((logprob, is_greedy), route) for logprob, is_greedy, route in scored]

    def write(self, jobs: list[Writing], routes: list[Route] | None = None) -> list[tuple[Any, Route]]:
        results: dict[int, tuple[Any, Route]] = {}
        for temperature, top_k, top_p in dict.fromkeys(job.sampling for job in jobs):
            rows = [row for row, job in enumerate(jobs) if job.sampling == (temperature, top_k, top_p)]
            replies = self.lm.generate(
                [jobs[row].context for row in rows],
                [jobs[row].max_new_tokens for row in rows],
                routes and [routes[row] for row in rows],
                stop=[jobs[row].stop for row in rows],
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                seed=next(self._seeds),
            )
            results |= {row: (reply.text, reply.route) for row, reply in zip(rows, replies, strict=True)}
        return [results[row] for row in range(len(jobs))]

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

    def _answer(self, kind: str, requests: Sequence[Any], results: list[Any]) -> list[Any]:
        for request, result in zip(requests, results, strict=True):
            self.cache_hook.add_partial(kind, request.args, result)
        return results

    def _scoring(self, context: str, continuation: str) -> Scoring:
        # As in lm-eval's own models, trailing white space is scored with the continuation.
        tokenizer, head = self.lm.tokenizer, context.rstrip()
        tokens = tokenizer.encode_after(head, context[len(head) :] + continuation)
        prompt = tokenizer.encode(head) or self._nothing
        whole = prompt if head == context else tokenizer.encode(context)
        room = self.max_length + 1 - len(tokens)
        if room < 1:
            raise InputError(f"a continuation of {len(tokens)} tokens is past max_length={self.max_length}")
        return Scoring(whole[-self.max_length :] if whole != prompt else prompt[-room:], prompt[-room:], tokens)

    def _writing(self, context: str, options: dict[str, Any]) -> Writing:
        options = dict(normalize_gen_kwargs(options, 256))
        stop, limit = tuple(filter(None, options.pop("until"))), options.pop("max_gen_toks")
        sampling = (
            float(options.pop("temperature", 0.0)),
            options.pop("top_k", 0),
            options.pop("top_p", 1.0),
        )
        if unknown := [name for name, value in options.items() if name != "do_sample" and value not in (1, None)]:
            raise InputError(f"the drllm model does not support the generation settings {unknown}")
        tokens = self.lm.tokenizer.encode(context) or self._nothing
        # A limit as large as the whole context, such as AIME's, gets the room that the prompt leaves.
        limit = limit if limit < self.max_length else max(self.max_length - len(tokens), 1)
        return Writing(tokens[limit - self.max_length :], stop, limit, sampling)


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    with plain_errors():
        cli_evaluate()
