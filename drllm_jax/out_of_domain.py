"""The paper's out-of-domain table, dense beside routed, from lm-eval's own task definitions."""

import collections
import functools
import logging
import pathlib
import re
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import datasets
import lm_eval
import tabulate
from absl import app, flags
from lm_eval.api.metrics import mean
from lm_eval.tasks import TaskManager
from lm_eval.tasks.squadv2.task import SQuAD2

from drllm_jax.errors import InputError, first_line, plain_errors
from drllm_jax.harness import HarnessLM
from drllm_jax.lm import RoutedLM
from drllm_jax.routes import Route
from drllm_jax.routing.policy import Plan
from drllm_jax.storage import Folder
from drllm_jax.tasks import hub

Row = dict[str, Any]


class Benchmark(NamedTuple):
    tasks: str  # an lm-eval task, or a group whose members may be missing one by one
    metric: str


BENCHMARKS = {
    "MMLU": Benchmark("mmlu", "acc,none"),
    "AIME24": Benchmark("aime24", "exact_match,none"),
    "TruthfulQA": Benchmark("truthfulqa_mc1", "acc,none"),
    "GSM8K": Benchmark("gsm8k", "exact_match,strict-match"),
    "SQuADv2": Benchmark("squadv2", "f1,none"),
    "GPQA Diamond": Benchmark("gpqa_diamond_zeroshot", "acc,none"),
    "AGIEval": Benchmark("agieval_en", "acc,none"),
    "PIQA": Benchmark("piqa", "acc,none"),
    "HellaSwag": Benchmark("hellaswag", "acc_norm,none"),
    "ARC-Easy": Benchmark("arc_easy", "acc,none"),
}
# The paper trains on ARC, so ARC-Easy runs only on request.
DEFAULT = [name for name in BENCHMARKS if name != "ARC-Easy"]


class _Remembering(HarnessLM):
    """Decides first, so that a request which falls back to dense is not run a second time."""

    def __init__(self, lm: RoutedLM, memo: dict[Any, Any]):
        super().__init__(pretrained=lm)
        self._memo = memo

    def score(self, pairs: list[Any], plans: list[Plan] | None = None) -> list[tuple[Any, Route]]:
        return self._recall(super().score, pairs)

    def write(self, writings: list[Any], plans: list[Plan] | None = None) -> list[tuple[Any, Route]]:
        return self._recall(super().write, writings)

    def _recall(self, work: Callable[..., list[Any]], items: list[Any]) -> list[tuple[Any, Route]]:
        keys = list(zip(items, self.lm.plans([item.context for item in items]), strict=True))
        if new := [key for key in keys if key not in self._memo]:
            self._memo.update(zip(new, work(*map(list, zip(*new, strict=True))), strict=True))
        return [self._memo[key] for key in keys]


class _Squad(SQuAD2):
    """lm-eval's task with its F1 computed here, since lm-eval fetches that metric's code from the hub."""

    def __init__(self, load: Callable[..., Any]):
        self._load = load
        super().__init__()
        self.config.task = "squadv2"

    def download(self, *_: Any, **__: Any) -> None:
        self.dataset = self._load(self.DATASET_PATH, self.DATASET_NAME)

    def process_results(self, doc: dict[str, Any], results: Sequence[Any]) -> dict[str, float]:
        return {"f1": squad_f1(results[0], doc["answers"]["text"])}

    def aggregation(self) -> dict[str, Any]:
        return {"f1": mean}

    def higher_is_better(self) -> dict[str, bool]:
        return {"f1": True}


def squad_f1(reply: str, answers: Sequence[str]) -> float:
    """SQuAD's word overlap with the best of the answers. Without any, only an empty reply is right."""

    def words(text: str) -> collections.Counter[str]:
        bare = text.lower().translate(str.maketrans("", "", string.punctuation))
        return collections.Counter(re.sub(r"\b(a|an|the)\b", " ", bare).split())

    said, golds = words(reply), list(filter(None, map(words, answers)))
    overlaps = (2 * (said & gold).total() / (said.total() + gold.total()) for gold in golds)
    return max(overlaps, default=float(not said))


def local_data(root: str) -> Callable[..., datasets.DatasetDict]:
    """A stand-in for `datasets.load_dataset` that reads from `root`."""
    read = functools.cache(hub.from_root)

    def load(path: str, name: str | None, /, **_: Any) -> datasets.DatasetDict:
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

    return load


def load_tasks(manager: TaskManager, name: str, root: str) -> tuple[list[Any], dict[str, str]]:
    """The members of an lm-eval task or group that can run, and why each of the others cannot."""
    load = local_data(root) if root else datasets.load_dataset
    tasks, missing = [], {}
    for member in _members(manager, name):
        config = manager.task_index[member].cfg
        spec: dict[str, Any] = {"task": member}
        try:
            if member == "squadv2":
                tasks.append(_Squad(load))
                continue
            if root:
                spec["custom_dataset"] = functools.partial(load, config["dataset_path"], config.get("dataset_name"))
            # lm-eval applies settings to one of its tasks only inside a group.
            tasks += manager.load({"group": "out_of_domain", "task": [spec]})["tasks"].values()
        except Exception as error:
            missing[member] = first_line(error)
            if name == "mmlu":  # its subjects come from one data set
                return [], missing
    return tasks, missing


def _members(manager: TaskManager, name: str) -> list[str]:
    entry = manager.task_index[name]
    if name in manager.all_subtasks:
        return [name]
    parts = sorted(entry.tags) if name in manager.all_tags else entry.cfg["task"]
    return [member for part in parts for member in _members(manager, part)]


def compare(
    lm: RoutedLM, names: Sequence[str], *, root: str, limit: int | None, manager: TaskManager | None = None
) -> Iterator[tuple[str, Row]]:
    """Each benchmark's row, as soon as it is known. Scores are points; a group weights its tasks by their questions."""
    if unknown := set(names) - set(BENCHMARKS):
        raise InputError(f"unknown benchmarks {sorted(unknown)}; choose from {', '.join(BENCHMARKS)}")
    manager = manager or TaskManager()
    for name in names:
        tasks, missing = load_tasks(manager, BENCHMARKS[name].tasks, root)
        row: Row = {"not_run": missing}
        try:
            row |= _scores(lm, tasks, BENCHMARKS[name].metric, limit, manager) if tasks else {}
        except InputError as error:  # such as a question that the model's context cannot hold
            missing[BENCHMARKS[name].tasks] = first_line(error)
        yield name, row


def _scores(lm: RoutedLM, tasks: list[Any], metric: str, limit: int | None, manager: TaskManager) -> Row:
    """lm-eval seeds the few-shot examples at each call, so both models get the same prompts."""
    row: Row = {}
    memo: dict[Any, Any] = {}
    for method, policy in (("dense", None), ("routed", lm.policy)):
        model = _Remembering(RoutedLM(lm.replicas, policy), memo)
        found = lm_eval.simple_evaluate(
            model, tasks=tasks, limit=limit, task_manager=manager, bootstrap_iters=0, log_samples=False
        )
        sizes = {task: counts["effective"] for task, counts in found["n-samples"].items()}
        total = sum(size * found["results"][task][metric] for task, size in sizes.items())
        row |= {"n": sum(sizes.values()), method: 100 * total / sum(sizes.values())}
        row["mean_layers"] = model.get_model_info()["mean_layers"]
    return row


def _ran(table: dict[str, Row]) -> dict[str, Row]:
    return {name: row for name, row in table.items() if "n" in row}


def describe(table: dict[str, Row]) -> str:
    ran = _ran(table)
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
        # lm-eval reports on each of some seventy tasks, twice.
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        table: dict[str, Row] = {}
        for name, row in compare(lm, options.benchmarks, root=root, limit=options.limit):
            table[name] = row
            if _ran(table):  # saved now, in case a later one fails
                record = {"routers": options.routers, "limit": options.limit, "benchmarks": table}
                Folder(options.workdir).write_json("eval/out_of_domain.json", record)
        print(describe(table))
        if not _ran(table):
            raise InputError("no benchmark could be run")


if __name__ == "__main__":
    flags.DEFINE_string("workdir", None, "A trained run.", required=True)
    flags.DEFINE_string("data_root", "", "A folder that stands in for the hub. Default: the run's data.root.")
    flags.DEFINE_integer("limit", None, "Questions for each lm-eval task (MMLU has 57).", lower_bound=1)
    flags.DEFINE_list("benchmarks", DEFAULT, f"Some of: {', '.join(BENCHMARKS)}.")
    flags.DEFINE_string("routers", "routed", "What the run ships, or a candidate that it fitted, such as gates.")
    flags.DEFINE_string("dtype", None, "auto, bfloat16 or float32. Default: the run's.")
    app.run(_main)
