"""Ranking by likelihood: `lm.classify` on 77 labels, and lm-eval's requests."""

import logging
import types
from typing import Any

import torch

from benchmarks import inputs
from benchmarks.bench import Bench, compiled, timed
from benchmarks.stock import DEVICE, Stock, logprobs, padded
from drllm_jax import RoutedLM
from drllm_jax.tasks import prompts
from drllm_jax.tasks.prompts import Question
from drllm_jax.tasks.task import Example, Style

_HARNESS_BATCHES = (16, 64) if DEVICE == "cpu" else (64, 256)
_SAMPLE = 4


def classify(bench: Bench) -> None:
    (texts, labels), count = inputs.labelled(bench.data), 16 * bench.scale
    style = Style("Message: {question}\nIntent:", None, labels=labels)
    lm = RoutedLM(bench.lm.replicas, prompts={"intents": style.to_json()})
    ours = compiled(lambda: lm.classify(texts[:count]))
    order = sorted(range(count), key=lambda row: len(texts[row]))
    sample = order[count // (2 * _SAMPLE) :: count // _SAMPLE][:_SAMPLE]
    asked = [prompts.ask("", Example("", texts[row], ""), style, lm.tokenizer) for row in sample]

    def theirs(stock: Stock) -> float:
        found = timed(lambda: [labels[_likeliest(stock, question, len(labels))] for question in asked])
        bench.agreement(
            "classify: labels", stock, [ours.result[row] == one for row, one in zip(sample, found.result, strict=True)]
        )
        return len(asked) / found.seconds

    def by_rows(stock: Stock) -> float:
        batches = [[(question.prompt, label) for label in question.continuations] for question in asked[1:3]]
        return (
            len(batches) / timed(lambda: [logprobs(stock.unrolled(), one).argmax().item() for one in batches]).seconds
        )

    stocks = bench.contenders(lambda stock: _likeliest(stock, asked[0], 16))
    for way, rate in (("a row for each label", by_rows), ("a hand-made tree mask", theirs)):
        bench.compare(f"classify, {len(labels)} labels: {way}", "texts", count, ours, stocks, rate)


@torch.inference_mode()
def _likeliest(stock: Stock, question: Question, count: int) -> int:
    """The prompt runs once. Its first `count` labels then follow in one pass, unpadded, each seeing only itself."""
    model, labels, length = stock.unrolled(), question.continuations[:count], len(question.prompt)
    fed = [(-1, at, token) for at, token in enumerate(question.prompt)]
    fed += [(row, length + at, token) for row, label in enumerate(labels) for at, token in enumerate(label[:-1])]
    owner, positions, tokens = padded(fed).T
    sees = (positions <= positions[:, None]) & ((owner == owner[:, None]) | (owner < 0))
    mask = torch.where(sees, 0, -torch.inf).to(model.dtype)[None, None]
    output = model(tokens[None], mask, positions[None], use_cache=False, logits_to_keep=len(fed) - length + 1)
    logprobs = output.logits[0].float().log_softmax(-1)
    first, rest = padded([label[:1] for label in labels])[:, 0], padded([[t for one in labels for t in one[1:]]])[0]
    return int(logprobs[0, first].index_add(0, owner[length:], logprobs[1:].gather(1, rest[:, None])[:, 0]).argmax())


def harness(bench: Bench) -> None:
    # The other rows run without lm-eval, which takes seconds to import.
    from lm_eval.models.huggingface import HFLM

    from drllm_jax.harness import HarnessLM

    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    model = HarnessLM(pretrained=bench.lm)
    asked: list[Any] = [
        types.SimpleNamespace(args=(f"Question: {example.question}\nAnswer:", f" {choice}"))
        for example in inputs.examples("arc", bench.data)[: 32 * bench.scale]
        for choice in example.choices
    ]
    ours = compiled(lambda: model.loglikelihood(asked))

    def answer(stock: Stock, some: list[Any], size: int) -> Any:
        hf = HFLM(stock.unrolled(), tokenizer=bench.lm.tokenizer.hf, batch_size=size)
        return timed(lambda: hf.loglikelihood(some, disable_tqdm=True))

    def theirs(stock: Stock) -> float:
        best = min((answer(stock, asked, size) for size in _HARNESS_BATCHES), key=lambda found: found.seconds)
        if stock.dtype == bench.lm.replicas.dtype.name == "float32":
            same = [abs(a[0] - b[0]) < 1e-3 for a, b in zip(ours.result, best.result, strict=True)]
            bench.agreement("lm-eval: log-likelihoods", stock, same)
        return len(asked) / best.seconds

    stocks = bench.contenders(lambda stock: answer(stock, asked[:8], 8))
    bench.compare("lm-eval, ARC-Easy", "requests", len(asked), ours, stocks, theirs)
