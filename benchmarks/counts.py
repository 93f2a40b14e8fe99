"""Counts what would cost time or memory on an accelerator, at real shapes, without one and without weights."""

import argparse
import dataclasses
import functools
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import decoding, inputs, search, shapes, training
from benchmarks.abstract import Counts, Device
from benchmarks.bench import Table
from drllm_jax import config, routes
from drllm_jax.engine import generation
from drllm_jax.engine.core import Engine, Request
from drllm_jax.engine.generation import Job
from drllm_jax.engine.replicas import Replicas
from drllm_jax.engine.rollouts import roll_out
from drllm_jax.methods import features, paper
from drllm_jax.methods.batches import Lesson
from drllm_jax.model import convert
from drllm_jax.model.source import Source
from drllm_jax.routing.policy import Plan, Policy
from drllm_jax.routing.routers import Routers
from drllm_jax.tasks.prompts import Question

# The GiB that JAX may allocate: what is left of a 16 GB card, and the default pool of a 40 GB one.
MEMORY = {"llama-3.2-3b": 14.0, "llama-3.1-8b": 30.0}
_GIB = 2**30
_RUNS = ("paper", "gates", "long")
Work = Callable[[], object]


def paper_run(replicas: Replicas, chunks: list[list[Question]]) -> Iterator[tuple[str, Work]]:
    engine, tokenizer, layers = replicas.engines[0], replicas.tokenizer, replicas.spec.num_layers
    section = config.default().train
    recipe = paper.Recipe(**{field.name: section[field.name] for field in dataclasses.fields(paper.Recipe)})
    mlp = paper.initialise(recipe, layers, engine.width, seed=0)
    policy = Policy(Routers(mlp, np.zeros((layers, 3), np.float32), max_edits=layers))
    simulations, labels = config.default().search.simulations, routes.one_edit_routes(layers)

    def pool(chunk: list[Question]) -> object:
        followed = [labels[row % len(labels)] for row in range(len(chunk))]
        return features.pool(engine, [one.prompt for one in chunk], followed, windows=recipe.windows, layers=layers)

    yield "search", lambda: [search.mcts(engine, tokenizer, chunk, simulations) for chunk in chunks]
    yield "router features", lambda: list(map(pool, chunks))
    yield "evaluation", lambda: _evaluate(replicas, chunks, policy)


def gates_run(replicas: Replicas, chunks: list[list[Question]]) -> Iterator[tuple[str, Work]]:
    spec, lessons = replicas.spec, [training.lesson(question) for chunk in chunks for question in chunk]
    plan = Plan.gated(routes.dense(spec.num_layers), np.ones((spec.num_layers, 2, spec.width), np.float32))
    yield "training", lambda: training.train(replicas, lessons, steps=32, drop=2)
    yield "evaluation", lambda: _evaluate(replicas, chunks, plan)


def long_prompts(replicas: Replicas, lengths: list[int]) -> Iterator[tuple[str, Work]]:
    engine, dense = replicas.engines[0], Plan(routes.dense(replicas.spec.num_layers))
    for length in lengths:
        job = Job(Request((2,) * (length - 128), dense), 128, lambda _: False)
        yield f"{length:,} tokens", functools.partial(generation.generate, engine, [job])
    longest = config.default().prompt.max_tokens
    lesson = Lesson((2,) * (longest - 128), ((3,) * 128,))
    yield f"training on {longest:,} tokens", lambda: training.train(replicas, [lesson], steps=1)


def _evaluate(replicas: Replicas, chunks: list[list[Question]], method: Plan | Policy) -> None:
    methods = (Plan(routes.dense(replicas.spec.num_layers)), method)
    for chunk in chunks:
        pairs = [(question, one) for question in chunk for one in methods]
        roll_out(replicas.engines[0], replicas.tokenizer, pairs, outputs=True)


def count(shape: str, options: argparse.Namespace, table: Table) -> None:
    device, memory, questions = Device(), options.memory or MEMORY.get(shape, 30.0), options.questions
    with tempfile.TemporaryDirectory() as scratch, device.installed(int(memory * _GIB)), decoding.without_drafts():
        shapes.save_without_weights(shape, pathlib.Path(scratch))
        replicas = Replicas(Source(scratch), options.dtype, 1, 1)
        model = convert.abstract(replicas.spec, replicas.dtype, replicas.meshes[0], replicas.layout.storage)
        weights = replicas.layout.weight_bytes
        replicas.engines = [Engine(model, weights)]
        layers = enumerate(replicas.engines[0].layers)
        device.layer_of = {id(weight): index for index, layer in layers for weight in layer.leaves}
        asked = [inputs.questions(task, "", replicas.tokenizer, questions * options.chunks) for task in ("arc", "dart")]
        ordered = [sorted(own, key=lambda question: question.prompt) for own in asked]
        parts = [own[start : start + questions] for own in ordered for start in range(0, len(own), questions)]
        table.add(shape, f"{weights / _GIB:.1f} GiB of weights in {memory:g} GiB; {sum(map(len, parts))} questions")
        runs = {
            "paper": paper_run(replicas, parts),
            "gates": gates_run(replicas, parts),
            "long": long_prompts(replicas, options.lengths),
        }
        for run in options.runs:
            programs: dict[Any, Any] = {}
            for stage, work in runs[run]:
                device.counts = Counts()
                work()
                _report(table, f"{shape}, {run}: {stage}", device.counts, weights)
                programs |= device.counts.programs
            held = [program.layers for program in programs.values()]
            text = f"{len(held)} programs: {held.count(1)} hold one layer, and {sum(one > 1 for one in held)} hold more"
            table.add(f"{shape}, {run}: in all", text)


def _report(table: Table, title: str, counts: Counts, weights: int) -> None:
    programs = counts.programs.values()
    figures = {
        "programs": len(programs),
        "with_layer": sum(program.layers > 0 for program in programs),
        "largest": max(program.lines for program in programs),
        "conditional": sum(program.conditionals > 0 for program in programs),
        "calls": counts.calls.total(),
        "steps": counts.calls["next_tokens"],
        "waits": counts.waits,
        "temporary_gib": max(program.temporary_bytes for program in programs if program.layers) / _GIB,
        "arrays_gib": (weights + counts.array_bytes) / _GIB,
        "peak_gib": (weights + counts.peak_bytes) / _GIB,
    }
    text = (
        "{programs} programs ({with_layer} with a layer, {conditional} with a conditional) of up to {largest} lines; "
        "{calls} calls; {steps} decoding steps; {waits} waits; "
        "{arrays_gib:.1f} GiB of arrays, {peak_gib:.1f} with temporaries, of which a layer's are {temporary_gib:.2f}"
    )
    by_name = {name: [one for one in programs if one.name == name] for name in counts.calls}
    each = {
        name: {"programs": len(own), "calls": counts.calls[name], "temporary": max(one.temporary_bytes for one in own)}
        for name, own in by_name.items()
    }
    table.add(title, text.format(**figures), **figures, by_function=each)


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--shapes", nargs="+", default=list(MEMORY), choices=shapes.SHAPES)
    flags.add_argument("--memory", type=float, help="GiB on the device; default 14 for the 3B shape, else 30")
    flags.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float32"), help="of products")
    flags.add_argument("--runs", nargs="+", default=_RUNS, choices=_RUNS)
    flags.add_argument("--questions", type=int, default=64, help="in a chunk")
    flags.add_argument("--chunks", type=int, default=1, help="of each of ARC and DART")
    flags.add_argument("--lengths", type=int, nargs="*", default=[4096, 8192, 16384, 32768])
    flags.add_argument("--json", type=pathlib.Path, help="also save the rows here, with counts for each function")
    return flags


def main() -> None:
    options = parser().parse_args()
    table = Table(options.json)
    for shape in options.shapes:
        count(shape, options, table)


if __name__ == "__main__":
    main()
