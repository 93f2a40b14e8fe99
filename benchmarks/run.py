"""Times drllm_jax and PyTorch side by side, on whatever device they find. Run nothing else meanwhile."""

import argparse
import json
import os
import pathlib
import resource
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared with PyTorch
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
os.environ.setdefault("TQDM_DISABLE", "1")

import jax
import torch

from benchmarks import decoding, harness, models, questions, scaling, search, training
from benchmarks.bench import Bench
from drllm_jax import RoutedLM

SECTIONS = {
    "search": search.run,
    "training": training.run,
    "decoding": decoding.run,
    "harness": harness.run,
    "routing": decoding.routing,
    "long": decoding.long,
    "start": decoding.start,
    "scaling": scaling.run,
}


def measure(name: str, options: argparse.Namespace) -> Bench:
    def load(dtypes: list[str]) -> tuple[dict, dict]:
        ours = {dtype: RoutedLM.from_pretrained(name, dtype=dtype, mesh=(1, 1)) for dtype in dtypes}
        return ours, {dtype: models.Stock(name, dtype) for dtype in dtypes}

    device = jax.local_devices()[0]
    print(
        f"{options.random or name}; JAX {jax.__version__} on {device.device_kind}; "
        f"PyTorch {torch.__version__} on {models.DEVICE}"
    )
    bench = Bench(name, options.data_root, options.scale or (1 if device.platform == "cpu" else 16), *load(["float32"]))
    decoding.check(bench)
    bench.ours, bench.theirs = {}, {}
    torch.cuda.empty_cache()
    bench.ours, bench.theirs = load(options.dtypes)
    for section in options.only:
        SECTIONS[section](bench)
    bench.note("compilation, all sections", "", f"{bench.compiling:.0f} s")
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    bench.note("peak host memory, both sides together", "", f"{host:.1f} GiB")
    if stats := device.memory_stats():
        bench.note("peak device memory, ours", "", f"{stats['peak_bytes_in_use'] / 2**30:.1f} GiB")
    return bench


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random", choices=models.SHAPES, help="random weights at this shape, offline")
    parser.add_argument("--data_root", default="", help="real ARC and DART questions; else invented ones")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16"], choices=["bfloat16", "float32"])
    parser.add_argument("--only", nargs="+", default=list(SECTIONS), choices=SECTIONS)
    parser.add_argument("--scale", type=int, help="multiplies the questions; default 1 on a CPU, else 16")
    parser.add_argument("--json", type=pathlib.Path, help="also save the results here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        name = options.model
        if options.random:
            texts = [
                example.question for task in ("arc", "dart") for example in questions.examples(task, options.data_root)
            ]
            name = models.save_random(options.random, pathlib.Path(scratch), texts)
        bench = measure(name, options)
    if options.json:
        options.json.write_text(json.dumps(bench.rows, indent=1))


if __name__ == "__main__":
    main()
