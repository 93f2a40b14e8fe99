"""Generation against PyTorch, what routing saves or costs in time, and how near the hardware's limits we are."""

import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.bench import Bench, seconds
from drllm_jax import RoutedLM, routes
from drllm_jax.inference.generation import Job, generate
from drllm_jax.inference.scoring import score
from drllm_jax.inference.wave import Request
from drllm_jax.model import backend
from drllm_jax.model.router import Policy
from drllm_jax.train import paper

_TOKENS = 128


def prompts(rows: int, length: int) -> list[tuple[int, ...]]:
    return [tuple(row) for row in np.random.default_rng(0).integers(100, 2000, (rows, length)).tolist()]


def decode(lm: RoutedLM, choices: list, count: int = _TOKENS, length: int = 32) -> list[list[int]]:
    """One row for each route or policy. No row stops early, on either side."""
    requests = map(Request, prompts(len(choices), length), choices)
    jobs = [Job(request, count, lambda _: False) for request in requests]
    return [generated.tokens for generated in generate(lm.replicas.decoders[0], jobs)]


def check(bench: Bench) -> None:
    lm = bench.ours["float32"]
    route = routes.edited(routes.edited(routes.dense(lm.num_layers), [3], routes.SKIP), [4], routes.REPEAT)
    if decode(lm, [route] * 2, 8) != bench.theirs["float32"].generate(prompts(2, 32), route, 8, eos_token_id=None):
        raise SystemExit("greedy tokens differ from PyTorch's in float32")
    bench.note("greedy tokens under a skip and a repeat", "float32", "equal")


def _against_pytorch(bench: Bench, dtype: str, title: str, rows: int, length: int, count: int) -> float:
    lm, stock = bench.ours[dtype], bench.theirs[dtype]
    route = routes.edited(routes.dense(lm.num_layers), [lm.num_layers // 2], routes.REPEAT)
    ours = bench.time(functools.partial(decode, lm, [route] * rows, count, length))
    stock.generate(prompts(1, 4), route, 2)
    theirs = seconds(functools.partial(stock.generate, prompts(rows, length), route, count, eos_token_id=None))
    tokens = rows * (count if count > 1 else length)
    bench.compare(title, dtype, "tokens/s", tokens / ours, tokens / theirs)
    return tokens / ours


def run(bench: Bench) -> None:
    for dtype, lm in bench.ours.items():
        rate = _against_pytorch(bench, dtype, f"decode {_TOKENS} tokens, batch 1", 1, 32, _TOKENS)
        _against_pytorch(bench, dtype, f"decode {_TOKENS} tokens, batch 16", 16, 32, _TOKENS)
        spec, big = lm.replicas.spec, jnp.ones((2**14, 2**13))
        read = (spec.layer_parameters * (spec.num_layers + 1) + spec.vocab * spec.width) * lm.replicas.dtype.itemsize
        passes = (jax.jit(jnp.sum), jax.jit(lambda x: x @ x[0]))
        bandwidth = big.nbytes / min(bench.time(lambda f=f, x=big: f(x).block_until_ready(), 3) for f in passes)
        bench.note(
            "batch 1: share of memory bandwidth",
            dtype,
            f"{rate * read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
        )


def long(bench: Bench) -> None:
    for dtype in bench.ours:
        _against_pytorch(bench, dtype, "prefill 2,000 tokens", 1, 2000, 1)
        _against_pytorch(bench, dtype, "decode 1,000 tokens, batch 1", 1, 32, 1000)


def routing(bench: Bench) -> None:
    dtype, lm = next(iter(bench.ours.items()))
    spec, dense = lm.replicas.spec, routes.dense(lm.num_layers)
    third = routes.edited(dense, range(1, lm.num_layers, 3), routes.SKIP)

    def prefill(route: routes.Route) -> None:
        score(
            lm.replicas.decoders[0],
            [Request(prompt, route, ((5,),)) for prompt in prompts(4 * bench.scale, 128)],
        )

    def relative(title: str, work: functools.partial, choice: object, baseline: object) -> float:
        # Alternated, so that a drift in the machine's speed hits both alike.
        times = np.min([[bench.time(functools.partial(work, one)) for one in (choice, baseline)] for _ in range(4)], 0)
        bench.note(title, dtype, f"{times[0] / times[1]:.3f} of dense time", ratio=times[0] / times[1])
        return times[1]

    taken = relative("a third of the layers skipped: prefill", functools.partial(prefill), third, dense)
    relative("a third of the layers skipped: decode", functools.partial(decode, lm), [third], [dense])
    spread = np.linspace(1, lm.num_layers - 2, 8).astype(int)
    mixed = [routes.edited(dense, [layer], 2 * (index % 2)) for index, layer in enumerate(spread)] * 2
    relative("batch 16 with 8 one-edit routes", functools.partial(decode, lm, count=32), mixed, [dense] * 16)
    # The paper's routers run at every layer, and a bias makes them choose the dense route.
    mlp = paper.initialise(paper.Recipe(), spec.num_layers, spec.width, seed=0)
    policy = dataclasses.replace(Policy.fixed(dense, spec.width), mlp=mlp, windows=8)
    policy = dataclasses.replace(policy, bias=policy.bias / 100)
    relative(f"routers on a {_TOKENS}-token generation", functools.partial(decode, lm), [policy], [dense])

    x, product = jnp.ones((2048, 2048), lm.replicas.dtype), jax.jit(backend.linear)
    peak = 2 * 2048**3 / bench.time(lambda: product(x, x).block_until_ready(), 3)
    rate = 2 * spec.layer_parameters * spec.num_layers * 512 * bench.scale / taken
    bench.note("prefill: share of the matrix product rate", dtype, f"{rate / peak:.0%} of {peak / 1e9:.0f} GFLOP/s")


def start(bench: Bench) -> None:
    dtype = next(iter(bench.ours))
    opened = "drllm_jax.RoutedLM.from_pretrained(sys.argv[1], dtype=sys.argv[2])"
    script = f"import sys, drllm_jax; {opened}.generate(['Hello'], 2)"
    launch = functools.partial(
        subprocess.run, [sys.executable, "-c", script, bench.name, dtype], check=True, capture_output=True
    )
    launch()
    bench.note("a second process, from launch to two tokens", dtype, f"{seconds(launch):.1f} s")
