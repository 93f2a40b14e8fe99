"""The paper's out-of-domain table, dense beside routed, from lm-eval's own task definitions."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import datasets
import lm_eval
import tabulate
from absl import app, flags
from lm_eval.tasks import TaskManager

from drllm_jax.errors import InputError, first_line, plain_errors
from drllm_jax.harness import HarnessLM
from drllm_jax.lm import RoutedLM
from drllm_jax.routes import Route
from drllm_jax.storage import Folder
from drllm_jax.tasks import hub


class Benchmark(NamedTuple):
    tasks: str  # an lm-eval task, or a group whose members may be missing one by one
    metric: str
    points: int = 100  # per unit of the metric


BENCHMARKS = {
    "MMLU": Benchmark("mmlu", "acc,none"),
    "AIME24": Benchmark("aime24", "exact_match,none"),
    "TruthfulQA": Benchmark("truthfulqa_mc1", "acc,none"),
    "GSM8K": Benchmark("gsm8k", "exact_match,strict-match"),
    "SQuADv2": Benchmark("squadv2", "f1,none", points=1),
    "GPQA Diamond": Benchmark("gpqa_diamond_zeroshot", "acc,none"),
    "AGIEval": Benchmark("agieval_en", "acc,none"),
    "PIQA": Benchmark("piqa", "acc,none"),
    "HellaSwag": Benchmark("hellaswag", "acc_norm,none"),
    "ARC-Easy": Benchmark("arc_easy", "acc,none"),
}
# The paper trains on ARC, so ARC-Easy runs only on request.
DEFAULT = [name for name in BENCHMARKS if name != "ARC-Easy"]


class _Remembering(HarnessLM):
    """Finds routes first, so that a request which stays dense is not run a second time."""

    def __init__(self, lm: RoutedLM, memo: dict[Any, Any]):
        super().__init__(pretrained=lm)
        self._memo = memo

    def score(self, pairs: list[Any], routes: list[Route] | None = None) -> list[tuple[Any, Route]]:
        return self._recall(super().score, pairs)

    def write(self, jobs: list[Any], routes: list[Route] | None = None) -> list[tuple[Any, Route]]:
        return self._recall(super().write, jobs)

    def _recall(self, work: Callable[..., list[Any]], items: list[Any]) -> list[tuple[Any, Route]]:
        keys = list(zip(items, self.lm.route([item.context for item in items]), strict=True))
        if new := [key for key in keys if key not in self._memo]:
            self._memo.update(zip(new, work(*map(list, zip(*new, strict=True))), strict=True))
        return [self._memo[key] for key in keys]


def local_data(root: str) -> contextlib.AbstractContextManager[Any]:
    """While it lasts, lm-eval's tasks load from `root` instead of the hub."""
    read = functools.cache(hub.from_root)

    def load(path: str, name: str | None = None, **_: Any) -> Any:
        folder = path.rpartition("/")[2].replace("agieval-", "agieval/")
        if name and pathlib.Path(root, folder, name).expanduser().is_dir():
            folder = f"{folder}/{name}"
        files = sorted(pathlib.Path(root, folder).expanduser().glob("*.jsonl"))
        if not files:
            raise InputError(f"the data folder has no {folder}")
        splits = {file.stem: read(root, folder, file.stem) for file in files}
        if folder == "mmlu":
            splits = {
                split: rows.select([row for row, subject in enumerate(rows["subject"]) if subject == name])
                for split, rows in splits.items()
            }
        # Zero-shot tasks name a training split that they never read.
        splits.setdefault("train", next(iter(splits.values())).select([0]))
        return datasets.DatasetDict(splits)

    return mock.patch.object(datasets, "load_dataset", load) if root else contextlib.nullcontext()


def _load_tasks(manager: TaskManager, benchmark: Benchmark, root: str) -> tuple[list[Any], dict[str, str]]:
    """The tasks that can run, and why each of the others cannot."""
    partial = benchmark.tasks == "agieval_en"
    tasks, missing = [], {}
    for name in manager.task_index[benchmark.tasks].cfg["task"] if partial else [benchmark.tasks]:
        try:
            if name == "squadv2":
                _require_squad_metric(offline=bool(root))
            with local_data(root):
                tasks += manager.load(name)["tasks"].values()
        except Exception as error:
            missing[name] = first_line(error)
    return tasks, missing


def _require_squad_metric(*, offline: bool) -> None:
    try:
        import evaluate

        with mock.patch.object(evaluate.config, "HF_EVALUATE_OFFLINE", offline):
            evaluate.load("squad_v2")
    except (ImportError, OSError):
        raise InputError("its metric comes from the hub, and is out of reach") from None


def compare(lm: RoutedLM, names: Sequence[str], *, root: str, limit: int | None) -> dict[str, dict[str, Any]]:
    """Scores in points. A group's score weights its tasks by their questions."""
    if unknown := set(names) - set(BENCHMARKS):
        raise InputError(f"unknown benchmarks {sorted(unknown)}; choose from {', '.join(BENCHMARKS)}")
    manager, table = TaskManager(), {}
    for name in names:
        benchmark, memo = BENCHMARKS[name], dict[Any, Any]()
        row: dict[str, Any] = {}
        for method, policy in (("dense", None), ("routed", lm.policy)):
            # Loaded for each method, since a task draws its few-shot examples as it goes.
            tasks, row["not_run"] = _load_tasks(manager, benchmark, root)
            if not tasks:
                break
            model = _Remembering(RoutedLM(lm.replicas, policy), memo)
            found = lm_eval.simple_evaluate(
                model, tasks=tasks, limit=limit, task_manager=manager, bootstrap_iters=0, log_samples=False
            )
            sizes = {task: counts["effective"] for task, counts in found["n-samples"].items()}
            total = sum(size * found["results"][task][benchmark.metric] for task, size in sizes.items())
            row |= {"n": sum(sizes.values()), method: benchmark.points * total / sum(sizes.values())}
            row["mean_layers"] = model.get_model_info()["mean_layers"]
        table[name] = row
    return table


def describe(table: dict[str, dict[str, Any]]) -> str:
    ran = {name: row for name, row in table.items() if "n" in row}
    lines: list[list[Any]] = [
        [name, row["n"], row["dense"], row["routed"], row["routed"] - row["dense"], row["mean_layers"]]
        for name, row in ran.items()
    ]
    if lines:
        lines.append(["Mean", None, *(sum(line[column] for line in lines) / len(lines) for column in range(2, 6))])
    headers = ["Benchmark", "n", "Dense", "Routed", "Change", "Layers"]
    text = tabulate.tabulate(lines, headers, "github", floatfmt=("", "", ".1f", ".1f", "+.2f", ".2f"))
    absent = [
        f"{name if name not in ran else f'{name}, {task}'}: not run ({reason})"
        for name, row in table.items()
        for task, reason in row["not_run"].items()
    ]
    return "\n".join([text, "", *absent])


def _main(argv: Sequence[str]) -> None:
    options = flags.FLAGS
    with plain_errors():
        if argv[1:]:
            raise InputError(f"unexpected arguments: {' '.join(argv[1:])}")
        lm = RoutedLM.from_run(options.workdir, dtype=options.dtype, routers=options.routers)
        root = options.data_root or Folder(options.workdir).read_json("config.json")["config"]["data"]["root"]
        table = compare(lm, options.benchmarks, root=root, limit=options.limit)
        print(describe(table))
        if not any("n" in row for row in table.values()):
            raise InputError("no benchmark could be run")
        record = {"routers": options.routers, "limit": options.limit, "benchmarks": table}
        Folder(options.workdir).write_json("eval/out_of_domain.json", record)


if __name__ == "__main__":
    flags.DEFINE_string("workdir", None, "A trained run.", required=True)
    flags.DEFINE_string("data_root", "", "A folder that stands in for the hub. Default: the run's data.root.")
    flags.DEFINE_integer("limit", None, "Questions for each lm-eval task (MMLU has 57).", lower_bound=1)
    flags.DEFINE_list("benchmarks", DEFAULT, f"Some of: {', '.join(BENCHMARKS)}.")
    flags.DEFINE_string("routers", "routed", "routed, paper, value or fixed.")
    flags.DEFINE_string("dtype", None, "auto, bfloat16 or float32. Default: the run's.")
    app.run(_main)
