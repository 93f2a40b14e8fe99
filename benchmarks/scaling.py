"""A whole run from the command line, on some questions and on ten times as many."""

import contextlib
import subprocess
import sys
import tempfile
import time

import psutil

from benchmarks.bench import Bench

_QUESTIONS = {"train": 48, "validation": 8, "test": 8}


def _whole_run(bench: Bench, dtype: str, factor: int) -> tuple[float, float]:
    """Seconds, and peak GiB. Memory is polled, since a child's own record starts from its parent's peak."""
    settings = {"model.name": bench.name, "model.dtype": dtype, "search.screen": 8, "search.edits": 4}
    settings |= {f"data.max_{split}": count * factor * bench.scale for split, count in _QUESTIONS.items()}
    settings["eval.budget_questions"] = settings["data.max_test"]
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    with tempfile.TemporaryDirectory() as workdir:
        command = [sys.executable, "-m", "drllm_jax.main", "--config=quickstart", f"--workdir={workdir}", *flags]
        start, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.1)
        if process.returncode:
            raise SystemExit(f"failed: {' '.join(command)}")
        return time.perf_counter() - start, peak / 2**30


def run(bench: Bench) -> None:
    dtype = next(iter(bench.ours))
    # The large run goes first, so that whatever is left to compile counts against it.
    (large, high), (small, low) = (_whole_run(bench, dtype, factor) for factor in (10, 1))
    result = f"{large:.0f} s against {small:.0f} s: {large / small:.1f}x; {high:.1f} GiB against {low:.1f} GiB"
    bench.note("a whole run on ten times the questions", dtype, result, ratio=large / small)
