"""The stages of a run. Each finds what earlier ones stored, so the same command resumes."""

import contextlib
import dataclasses
import pathlib
import time
from collections.abc import Sequence

from ml_collections import ConfigDict

from drllm_jax import routes, workdir
from drllm_jax.errors import InputError
from drllm_jax.evaluate import baselines, budget, metrics, report, selection, testing, trials
from drllm_jax.evaluate.shipped import Selection
from drllm_jax.export import card
from drllm_jax.export import folder as exports
from drllm_jax.model.router import Policy
from drllm_jax.run import Run, say
from drllm_jax.search import driver
from drllm_jax.search.store import is_leader
from drllm_jax.storage import Folder, digest
from drllm_jax.train import logs, value
from drllm_jax.train.checkpoints import Fitted
from drllm_jax.train.paper import Recipe

# Training questions that are run before the search, for each task, and for ShortGPT's calibration.
_SAMPLE = 64
_EVALUATION_FILES = (
    "eval/summary.json",
    "eval/results.json",
    "eval/predictions.jsonl",
    "eval/plots",
    "report.html",
)


def execute(config: ConfigDict, location: str, stages: Sequence[str] = ()) -> None:
    """Runs the named stages, by default all, in their own order."""
    if unknown := [stage for stage in stages if stage not in STAGES]:
        raise InputError(f"there is no stage {unknown[0]!r}; the stages are {', '.join(STAGES)}")
    run = Run(config, location)
    with workdir.locked(run.workdir) if is_leader() else contextlib.nullcontext():
        workdir.check(run.workdir, run.search_identity)
        if "train" not in stages and {"evaluate", "export"} & set(stages):
            run.selection()  # refuses other settings before they replace those in config.json
        if is_leader():
            workdir.describe(run.workdir, config.to_dict(), run.model, run.search_identity)
        run.workdir.wait_for("config.json")
        layout = run.replicas.layout
        say(
            f"{config.model.name}: {run.replicas.spec.num_layers} layers, {run.model['dtype']}, "
            f"mesh {layout.data}x{layout.model}"
        )
        for task in run.tasks:
            sizes = ", ".join(f"{len(task.splits[split])} {split}" for split in ("train", "validation", "test"))
            say(
                f"{task.name}: {sizes} questions" + f"; {task.duplicates} repeated rows removed" * bool(task.duplicates)
            )
        for name, stage in STAGES.items():
            if name in stages or not stages:
                stage(run)


def search(run: Run) -> None:
    for warning in _dense_warnings(run):
        say(f"warning: {warning}")
    rows = driver.run(run.store("search"), run.train, run.search_settings)
    if is_leader():
        run.workdir.write_lines("search/labels.jsonl", rows)
    run.workdir.wait_for("search/labels.jsonl")
    findings = run.candidates.findings
    say(
        f"Search: {findings.rollouts} rollouts. Of {len(run.train)} training questions, dense gets "
        f"{findings.correct[:, 0].sum():.0f} right, and some route gets {sum(map(bool, findings.labels))}."
    )


def train(run: Run) -> None:
    chosen = Selection.find(run.workdir)
    if chosen is None or chosen.settings != run.training_identity:
        chosen = _fit_and_select(run)
    say(f"\n{metrics.table(metrics.EVIDENCE_HEADERS, metrics.evidence_rows(chosen.evidence))}\n{chosen.reason}")


def _fit_and_select(run: Run) -> Selection:
    config, candidates, name, exported = run.config, run.candidates, run.training_identity, _export_folder(run)
    recipe = Recipe(**{field.name: config.train[field.name] for field in dataclasses.fields(Recipe)})
    paper = candidates.paper(recipe, config.train.max_labels, fix_share=config.train.fix_share, seed=config.seed)
    say(logs.describe(paper.notes))
    policies = {
        "paper": dataclasses.replace(paper.policy, knob=config.routing.knob),
        "value": candidates.value(),
        "fixed": Policy.fixed(candidates.fixed_route(), candidates.width),
    }
    choice = selection.choose(candidates, policies, run.validation, config.routing.ship)
    if config.routing.budget is not None:
        choice = budget.choose(candidates, config.routing.budget, run.validation, choice)
    evidence = {method: tried.to_json() for method, tried in choice.tried.items()}

    stored = {method: f"{method}-{digest(name, value.VERSION)}" for method in ("routed", *policies)}
    for method, policy in {"routed": choice.policy, **policies}.items():
        if is_leader() and not run.workdir.exists(f"routers/{stored[method]}.json"):
            Fitted(policy, paper.notes if method == "paper" else {}).save(run.workdir / "routers", stored[method])
    if is_leader():
        # What describes any previous routers goes before they do.
        for stale in (*_EVALUATION_FILES, "eval/out_of_domain.json"):
            run.workdir.remove(stale)
        exports.remove(exported)
        logs.write(run.workdir / "routers/logs", paper.notes)
        Selection(name, run.model, run.prompts, choice.name, choice.reason, evidence, stored).write(run.workdir)
    while (found := Selection.find(run.workdir)) is None or found.settings != name:
        time.sleep(0.5)  # process 0 is still writing
    return found


def evaluate(run: Run) -> None:
    config, chosen, store, findings = run.config, run.selection(), run.store("eval"), run.candidates.findings
    fitted = {method: chosen.load(run.workdir, method) for method in chosen.checkpoints}
    influence = baselines.block_influence(store, run.train[:_SAMPLE])
    policies = {method: one.policy for method, one in fitted.items()}
    outcomes = testing.run(store, run.test, policies, influence, config.seed)
    few = config.eval.budget_questions
    sweep = testing.budget_sweep(
        run.candidates, store, config.eval.budgets, run.validation[:few], run.test[:few], influence
    )
    warnings = _dense_warnings(run)
    if not is_leader():
        return

    results = {task.name: testing.figures(run.test, outcomes, findings, task.name) for task in run.tasks}
    pooled = testing.figures(run.test, outcomes, findings, None)
    summary = {
        "verdict": metrics.verdict(pooled, chosen.shipped),
        "shipped": chosen.shipped,
        "warnings": warnings,
        "pooled": pooled,
        "budget_sweep": sweep,
        "paper": fitted["paper"].notes,
    }
    images = report.plots(summary, run.test, outcomes)
    run.workdir.remove("eval/plots")
    for name, image in images.items():
        run.workdir.write(f"eval/plots/{name}.png", image)
    run.workdir.write("report.html", report.render(summary, results, chosen, images, run.test, outcomes).encode())
    run.workdir.write_lines("eval/predictions.jsonl", testing.predictions(run.test, outcomes))
    run.workdir.write_json("eval/results.json", results)
    run.workdir.write_json("eval/summary.json", summary)
    for task, figures in results.items():
        say(f"\n{task}\n{metrics.table(metrics.HEADERS, metrics.rows(figures))}")
    say(f"{metrics.CEILING_NOTE}\n\n{summary['verdict']}\nReport: {run.workdir / 'report.html'}")


def export(run: Run) -> None:
    if not is_leader():
        return
    chosen, folder, source, kind = run.selection(), _export_folder(run), run.replicas.source, run.config.export.format
    policy = chosen.load(run.workdir).policy
    summary = run.workdir.read_json("eval/summary.json") if run.workdir.exists("eval/summary.json") else None
    route = None
    if kind == "unrolled":
        route = routes.parse(run.config.export.route) if run.config.export.route else policy.fixed_route
        if route is None:
            best = routes.to_digits(chosen.load(run.workdir, "fixed").policy.fixed_route or ())
            raise InputError(f"this run ships routers, not one route; name one, such as export.route={best}")
    exports.remove(folder)
    folder.write("README.md", card.write(chosen, summary, kind, route).encode())
    if route is not None:
        exports.write_unrolled(folder, source, route)
    elif kind == "routers":
        exports.write_routers(folder, policy, {"model": chosen.model, "prompts": chosen.prompts})
    else:
        exports.write_routed(folder, source, policy, {"prompts": chosen.prompts})
    say(f"Export: {folder}")


def _export_folder(run: Run) -> Folder:
    folder, source = run.workdir / "export", run.replicas.source
    if folder.is_local and source.is_local and source.folder == pathlib.Path(folder.path).resolve():
        raise InputError("model.name is this run's own export, which training or exporting would replace")
    return folder


def _dense_warnings(run: Run) -> list[str]:
    found = []
    for task in run.tasks:
        sample = [question for question in run.train if question.task == task.name][:_SAMPLE]
        methods = {"dense": routes.dense(run.replicas.spec.num_layers)}
        dense = trials.run(run.store("search"), sample, methods, title=f"try {task.name}", outputs=True)["dense"]
        found += metrics.warnings(sample, dense)
    return found


STAGES = {"search": search, "train": train, "evaluate": evaluate, "export": export}
