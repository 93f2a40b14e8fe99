import pytest

from drllm_jax import config
from drllm_jax.engine.replicas import Replicas
from drllm_jax.model.source import Source
from drllm_jax.search import driver, sweep
from drllm_jax.search.labels import Findings
from drllm_jax.storage import Folder
from drllm_jax.store.chunks import Store
from drllm_jax.tasks import arc, prompts
from drllm_jax.tasks.task import Example
from tests import tiny


@pytest.fixture(scope="module")
def replicas(model):
    return Replicas(Source(model), "float32")


@pytest.fixture(scope="module")
def questions(replicas):
    examples = [Example(word, f"{word} cat", "AB"[row % 2], ("sun", "dog")) for row, word in enumerate(tiny.WORDS)]
    return [prompts.ask("task", example, arc.RANKED, replicas.tokenizer) for example in examples]


def search(replicas, questions, folder, **changes):
    section = config.default().search
    section.update(screen=8, edits=4, **changes)
    rows = list(driver.run(Store(Folder(folder), replicas, 64), questions, driver.relevant_settings(section, 0)))
    return rows, Findings.gather(questions, rows.__iter__)


@pytest.mark.parametrize(("method", "screened"), [("focused", 8), ("sweep", 0), ("mcts", 0)])
def test_only_the_questions_that_chose_the_routes_are_screened(replicas, questions, tmp_path, method, screened):
    rows, findings = search(replicas, questions, tmp_path, method=method)
    assert findings.screened.tolist() == [row < screened for row in range(len(questions))]
    assert all(row["rollouts"][0]["route"] == "1111" for row in rows)
    if method != "mcts":
        assert len(rows[-1]["rollouts"]) == {"focused": 5, "sweep": 9}[method]


def test_a_stored_search_is_read_back_unless_its_settings_differ(replicas, questions, tmp_path, monkeypatch):
    first, _ = search(replicas, questions, tmp_path, method="focused")
    monkeypatch.delattr(sweep, "search")
    assert search(replicas, questions, tmp_path, method="focused")[0] == first
    short, long = (search(replicas, questions, tmp_path, method="mcts", simulations=n)[1].rollouts for n in (1, 5))
    assert short == 2 * len(questions) < long
