"""ARC-Easy log-likelihood requests, answered by our lm-eval model and by lm-eval's `hf`."""

import functools
import types

import numpy as np
from lm_eval.models.huggingface import HFLM

from benchmarks import questions
from benchmarks.bench import Bench, seconds
from benchmarks.models import DEVICE
from drllm_jax import routes
from drllm_jax.harness import HarnessLM

BATCH_SIZES = (16, 64) if DEVICE == "cpu" else (64, 256)


def run(bench: Bench) -> None:
    requests = [
        types.SimpleNamespace(args=(f"Question: {example.question}\nAnswer:", f" {choice}"))
        for example in questions.examples("arc", bench.root)[: 16 * bench.scale]
        for choice in example.choices
    ]
    for dtype, lm in bench.ours.items():
        ours, stock = HarnessLM(pretrained=lm), bench.theirs[dtype].unroll(routes.dense(lm.num_layers))
        taken, times, expected = bench.time(functools.partial(ours.loglikelihood, requests)), [], []
        for size in BATCH_SIZES:
            theirs = HFLM(stock, tokenizer=lm.tokenizer.hf, batch_size=size)
            times.append(
                seconds(lambda model=theirs, found=expected: found.append(model.loglikelihood(requests, True)))
            )
            if times[-1] > 20:  # bound by arithmetic already
                break
        if dtype == "float32":
            np.testing.assert_allclose(np.array(ours.loglikelihood(requests)), np.array(expected[0]), atol=1e-3)
        bench.compare(
            "lm-eval, ARC-Easy log-likelihoods",
            dtype,
            "requests/s",
            len(requests) / taken,
            len(requests) / min(times),
        )
