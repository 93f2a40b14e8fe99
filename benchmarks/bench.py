"""What every benchmark shares: the models, the clock and the table of results."""

import dataclasses
import functools
import json
import pathlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from benchmarks.stock import Stock
from drllm_jax import RoutedLM

_NOTABLE = 0.03  # a share of the time
# A probe is too short and too unlike the work to settle a closer race, so both types then do all of it.
_FAR_SLOWER = 2


class Timed[Result](NamedTuple):
    result: Result
    seconds: float
    compiling: float  # the part of `seconds` that JAX spent on new programs


def timed[Result](work: Callable[[], Result]) -> Timed[Result]:
    """`work` must bring its result to the host, so that nothing is left in flight."""
    compiling = []

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.endswith(("backend_compile_duration", "jaxpr_to_mlir_module_duration")):
            compiling.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    start, result = time.perf_counter(), work()
    seconds = time.perf_counter() - start
    jax.monitoring.unregister_event_duration_listener(listen)
    return Timed(result, seconds, sum(compiling))


def warmed[Result](work: Callable[[], Result]) -> Timed[Result]:
    """On an accelerator, both sides take longer to prepare kernels for a new shape than to do the work."""
    if jax.default_backend() != "cpu":
        work()
    return timed(work)


def compiled[Result](work: Callable[[], Result]) -> Timed[Result]:
    """For short work: a second try if the first had to compile."""
    first = timed(work)
    return timed(work) if first.compiling > _NOTABLE * first.seconds else first


@dataclasses.dataclass
class Table:
    """Prints each row, and rewrites the file, as soon as the row is known."""

    file: pathlib.Path | None
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def add(self, title: str, text: str, **figures: Any) -> None:
        print(f"{title:56} {text}", flush=True)
        self.rows.append({"row": title, "text": text, **figures})
        if self.file:
            self.file.write_text(json.dumps(self.rows, indent=1))


@dataclasses.dataclass
class Bench:
    lm: RoutedLM
    stocks: list[Stock]  # one for each type; none where PyTorch cannot use the device
    table: Table
    data: str  # a folder of real questions; empty for invented ones
    is_random: bool  # whether the weights are
    scale: int  # multiplies the work of the short rows
    questions: int  # in each search
    simulations: int
    compiles: bool  # whether PyTorch decodes with a static cache, which on a GPU it also compiles

    def contenders(self, probe: Callable[[Stock], object]) -> list[Stock]:
        """PyTorch's types, less one that is far slower at `probe`, a small piece of the work to come."""

        def seconds(stock: Stock) -> float:
            probe(stock)
            return min(timed(functools.partial(probe, stock)).seconds for _ in range(3))

        if len(self.stocks) < 2:
            return self.stocks
        times = {stock: seconds(stock) for stock in self.stocks}
        self.table.add("  probe", ", ".join(f"{stock.dtype} {taken:.2f} s" for stock, taken in times.items()))
        return [stock for stock in self.stocks if times[stock] < _FAR_SLOWER * min(times.values())]

    def compare(
        self, title: str, unit: str, count: int, ours: Timed[Any], stocks: list[Stock], rate: Callable[[Stock], float]
    ) -> None:
        """We did `count` units of work. `rate` measures PyTorch's. Any compiling that is left counts against us."""
        own, model = count / ours.seconds, self.lm.replicas
        text = f"{own:8.4g} {unit}/s"
        figures = {"model": model.source.name, "dtype": model.dtype.name, "unit": unit, "count": count, "ours": own}
        if stocks:
            theirs, dtype = max((rate(stock), stock.dtype) for stock in stocks)
            text += f", PyTorch {theirs:.4g} in {dtype}: {own / theirs:.2f}x"
            figures |= {"pytorch": theirs, "pytorch_dtype": dtype, "ratio": own / theirs}
        if (share := ours.compiling / ours.seconds) > _NOTABLE:
            text += f" ({share:.0%} of our time was compiling)"
        self.table.add(title, text, **figures, seconds=ours.seconds, compiling=ours.compiling)

    def agreement(self, title: str, stock: Stock, same: list[bool]) -> None:
        """In float32 the two sides must agree. bfloat16 rounds differently on each."""
        self.table.add(title, f"{sum(same)} of {len(same)} are PyTorch's")
        if stock.dtype == self.lm.replicas.dtype.name == "float32" and not all(same):
            raise SystemExit(f"{title}: the results differ from PyTorch's in float32")
