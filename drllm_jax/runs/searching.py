"""The search stage: writes `search/labels.jsonl`."""

from drllm_jax.runs.run import Run
from drllm_jax.search import driver
from drllm_jax.store.hosts import say


def search(run: Run) -> None:
    run.keep_search(lambda: driver.run(run.store("search"), run.train, run.search_settings))
    findings = run.findings
    assert findings
    say(
        f"Search: {findings.rollouts} rollouts. Of {len(run.train)} training questions, dense gets "
        f"{findings.correct[:, 0].sum():.0f} right, and some route gets {sum(map(bool, findings.labels))}."
    )
