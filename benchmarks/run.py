"""Times drllm_jax and PyTorch side by side, on whatever device they find. Run nothing else meanwhile."""

import argparse
import functools
import pathlib
import platform
import re
import tempfile
from collections.abc import Callable

import jax
import torch
import transformers

from benchmarks import decoding, scoring, search, shapes, training
from benchmarks.bench import Bench, Table, timed
from benchmarks.stock import DEVICE, Stock
from drllm_jax import RoutedLM
from drllm_jax.errors import plain_errors

ROWS: dict[str, Callable[[Bench], None]] = {
    "sweep": functools.partial(search.run, task="arithmetic"),
    "arc": functools.partial(search.run, task="arc"),
    "dart": functools.partial(search.run, task="dart"),
    "training": training.run,
    "decoding": decoding.replies,
    "long": decoding.long_prompt,
    "classify": scoring.classify,
    "harness": scoring.harness,
}
_TYPES = ("bfloat16", "float32")


def parser(description: str | None) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--data", "--data_root", default="", help="a folder of real questions; else invented ones")
    flags.add_argument("--only", nargs="+", default=list(ROWS), choices=ROWS)
    flags.add_argument("--dtypes", nargs="+", default=["auto"], choices=("auto", *_TYPES), help="ours")
    flags.add_argument("--pytorch", nargs="*", default=_TYPES, choices=_TYPES, help="of these, the faster counts")
    flags.add_argument("--questions", type=int, default=64, help="in each search")
    flags.add_argument("--simulations", type=int, default=20, help="of MCTS; the paper has 50")
    flags.add_argument("--scale", type=int, help="multiplies the short rows' work; default 1 on a CPU, else 8")
    flags.add_argument("--compile", action="store_true", help="PyTorch's decoding, on a GPU; it takes minutes")
    flags.add_argument("--json", type=pathlib.Path, help="also save the rows here")
    return flags


def measure(name: str, options: argparse.Namespace, table: Table, *, is_random: bool) -> None:
    device = jax.local_devices()[0]
    info = pathlib.Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    processor = cpu[1] if cpu else platform.machine()
    table.add(
        "random weights" if is_random else name,
        f"JAX {jax.__version__} on {device.device_kind}; PyTorch {torch.__version__} on {DEVICE}; "
        f"transformers {transformers.__version__}; {torch.get_num_threads()} threads of {processor}",
    )
    is_shared = {"cuda": "gpu", "cpu": "cpu"}[DEVICE] == device.platform
    if not is_shared:
        table.add("PyTorch", "is left out, since it does not run on JAX's device")
    stocks = [Stock(name, dtype) for dtype in options.pytorch if is_shared]
    scale = options.scale or (1 if device.platform == "cpu" else 8)
    for dtype in options.dtypes:
        lm = RoutedLM.from_pretrained(name, dtype=dtype, mesh=(1, 1))
        table.add("our type", lm.replicas.dtype.name)
        sizes = (scale, options.questions, options.simulations)
        bench = Bench(lm, stocks, table, options.data, is_random, *sizes, compiles=options.compile)
        for row in options.only:
            whole = timed(functools.partial(ROWS[row], bench))
            table.add(
                f"  {row}, with every warm-up", f"{whole.seconds:.0f} s, {whole.compiling:.0f} of them our compiling"
            )
        lm.replicas.unload()
    if stats := device.memory_stats():
        table.add("our peak device memory", f"{stats['peak_bytes_in_use'] / 2**30:.1f} GiB")


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    flags.add_argument("--random", choices=shapes.SHAPES, help="random weights at this shape, offline")
    options = flags.parse_args()
    with plain_errors(), tempfile.TemporaryDirectory() as scratch:
        name = shapes.save_random(options.random, pathlib.Path(scratch)) if options.random else options.model
        measure(name, options, Table(options.json), is_random=bool(options.random))


if __name__ == "__main__":
    main()
