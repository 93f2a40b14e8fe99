"""What every benchmark shares: the models, the clock and the table of results."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.models import Stock
from drllm_jax import RoutedLM


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@dataclasses.dataclass
class Bench:
    """Keyed by type. Both sides return values to the host, so no timing leaves work in flight."""

    name: str
    root: str
    scale: int
    ours: dict[str, RoutedLM]
    theirs: dict[str, Stock]
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    compiling: float = 0.0

    def __post_init__(self) -> None:
        jax.monitoring.register_event_duration_secs_listener(self._count)

    def _count(self, event: str, duration: float, **_: object) -> None:
        self.compiling += duration * event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration"))

    def time(self, work: Callable[[], object], repeats: int = 1) -> float:
        """Our best time after compilation. A run is repeated if over 3% of it went into compiling."""
        times: list[float] = []
        while len(times) < repeats:
            before, taken = self.compiling, seconds(work)
            times += [taken] * (self.compiling - before <= 0.03 * taken)
        return min(times)

    def compare(self, work: str, dtype: str, unit: str, ours: float, theirs: float) -> None:
        """Both figures are rates."""
        self.note(work, dtype, f"{ours:.3g} against {theirs:.3g} {unit}: {ours / theirs:.2f}x", ratio=ours / theirs)

    def note(self, work: str, dtype: str, result: str, **figures: float) -> None:
        self.rows.append({"work": work, "dtype": dtype, "result": result, **figures})
        print(f"{work:58} {dtype:9} {result}", flush=True)
