"""Checks a device offline, on random weights at a real shape: parity with PyTorch, and then the benchmarks."""

import pathlib
import tempfile
from typing import Any

import numpy as np
import torch

from benchmarks import inputs, run, shapes, training
from benchmarks.bench import Table
from benchmarks.stock import DEVICE, Stock, logprobs
from drllm_jax import RoutedLM, config
from drllm_jax.errors import plain_errors
from drllm_jax.methods import gates
from drllm_jax.methods.batches import Lesson
from drllm_jax.methods.trainer import Recipe

# Parity needs each kernel at its real width, but only a few layers.
_ROUTES = [(1, 1, 1, 1), (1, 0, 2, 1), (2, 1, 1, 0)]


def parity(name: str, table: Table) -> None:
    """Float32 must give PyTorch's results. bfloat16 may stray from them three times as far as PyTorch's own does."""
    stocks = {dtype: Stock(name, dtype) for dtype in ("float32", "bfloat16")}
    for dtype, stock in stocks.items():
        lm = RoutedLM.from_pretrained(name, dtype=dtype, mesh=(1, 1))
        lessons = list(map(training.lesson, inputs.questions("dart", "", lm.tokenizer, 4)))
        if dtype == "float32":
            prompts = [lesson.prompt for lesson in lessons[: len(_ROUTES)]]
            expected = [stock.generate([prompt], 16, route)[0] for prompt, route in zip(prompts, _ROUTES, strict=True)]
            is_equal = [reply.token_ids for reply in lm.generate(prompts, 16, _ROUTES)] == expected
            _require(table, "float32 greedy tokens", "equal" if is_equal else "differ", is_equal)
        for title, ours, theirs in (
            ("log-probabilities", _scores, _stock_scores),
            ("gradients", _gradient, _stock_gradient),
        ):
            exact = theirs(stocks["float32"], lessons)
            error, own_error = (np.abs(found - exact).max() for found in (ours(lm, lessons), theirs(stock, lessons)))
            bound = max(1e-3 * min(np.abs(exact).max(), 1), 3 * own_error)
            _require(table, f"{dtype} {title}", f"off by {error:.2g}, of at most {bound:.2g}", error <= bound)


def _require(table: Table, title: str, text: str, holds: bool) -> None:
    table.add(f"parity: {title}", text, holds=bool(holds))
    if not holds:
        raise SystemExit(f"{title} are not PyTorch's on this device")


def _scores(lm: RoutedLM, lessons: list[Lesson]) -> np.ndarray:
    return np.array(
        lm.score(*zip(*[(one.prompt, one.replies[0], route) for route in _ROUTES for one in lessons], strict=True))
    )


def _stock_scores(stock: Stock, lessons: list[Lesson]) -> np.ndarray:
    pairs = [(one.prompt, one.replies[0]) for one in lessons]
    return np.concatenate([logprobs(stock.unrolled(route), pairs).cpu() for route in _ROUTES])


def _gradient(lm: RoutedLM, lessons: list[Lesson]) -> np.ndarray:
    """Of the mean loss with respect to every channel's gate, at 1."""
    ones = np.ones((lm.num_layers, 2, lm.replicas.spec.width), np.float32)
    trainer = gates.trainer_for(lm.replicas, ones, Recipe(**config.default().gates.to_dict()))
    params = [{"sublayer": np.ones((2, 1), np.float32), "channel": own} for own in ones]
    return np.stack([own["channel"] for own in trainer.unflatten(trainer.gradient(params, _ROUTES[0], lessons)[1])])


def _stock_gradient(stock: Stock, lessons: list[Lesson]) -> np.ndarray:
    model: Any = stock.unrolled()
    scales = torch.ones((len(model.model.layers), 2, model.config.hidden_size), device=DEVICE, requires_grad=True)
    hooks = [
        outlet.register_forward_hook(lambda _, __, output, gate=gate: (output * gate).to(output.dtype))
        for layer, own in zip(model.model.layers, scales, strict=True)
        for outlet, gate in zip((layer.self_attn.o_proj, layer.mlp), own, strict=True)
    ]
    loss = -logprobs(model, [(one.prompt, one.replies[0]) for one in lessons]).sum() / sum(
        one.weight for one in lessons
    )
    for hook in hooks:
        hook.remove()
    return torch.autograd.grad(loss, scales)[0].cpu().numpy()


def main() -> None:
    flags = run.parser(__doc__)
    flags.add_argument("--shape", default="llama-3.2-3b", choices=shapes.SHAPES)
    flags.set_defaults(only=["sweep", "arc", "dart", "training", "decoding", "long"])
    options = flags.parse_args()
    table = Table(options.json)
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        parity(
            shapes.save_random(options.shape, pathlib.Path(scratch, "few"), num_hidden_layers=len(_ROUTES[0])), table
        )
        run.measure(shapes.save_random(options.shape, pathlib.Path(scratch, "all")), options, table, is_random=True)


if __name__ == "__main__":
    main()
