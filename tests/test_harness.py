import json
import random
import types

import lm_eval
import pytest
from lm_eval.api.registry import get_model
from lm_eval.tasks import TaskManager

from drllm_jax import RoutedLM, out_of_domain
from drllm_jax.harness import HarnessLM
from tests import planted, tiny


def requests(*arguments):
    return [types.SimpleNamespace(args=args) for args in arguments]


@pytest.fixture(scope="module")
def theirs(model):
    return get_model("hf")(pretrained=model, dtype="float32", device="cpu", max_length=48)


@pytest.fixture(scope="module")
def ours(lm):
    return HarnessLM(pretrained=lm, max_length=48)


def test_log_likelihoods_equal_the_hf_model(ours, theirs, lm):
    greedy = lm.generate(["red cat"], 1)[0].text
    asked = requests(
        ("red cat", " dog"), ("red cat", greedy), ("red ", "sun"), ("", "Answer"), ("x y z " * 30, " moon")
    )
    for (score, is_greedy), (expected, expected_greedy) in zip(
        ours.loglikelihood(asked), theirs.loglikelihood(asked), strict=True
    ):
        assert score == pytest.approx(expected, abs=1e-3) and is_greedy == expected_greedy
    texts = requests(("red cat",), ("x y z " * 30,))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-2)


def test_each_request_has_its_own_stops(ours, theirs):
    asked = requests(
        *(("red cat", {"until": until, "max_gen_toks": 20}) for until in (list("aeiouAEIOU123"), ["never"]))
    )
    short, long = ours.generate_until(asked)
    assert [short, long] == theirs.generate_until(asked) and len(short) < len(long)


def test_a_chat_prompt_gets_the_route_that_generate_gives_it(lm):
    routed = RoutedLM(lm.replicas, planted.random_policy(pooling="summary"))
    chats = [[{"role": "user", "content": word}] for word in tiny.WORDS]
    model = HarnessLM(pretrained=routed)
    contexts = [model.apply_chat_template(chat) for chat in chats]
    chosen = routed.route(chats)
    assert chosen != routed.route([context.rstrip() for context in contexts])
    scores = model.loglikelihood(requests(*((context, "red") for context in contexts)))
    expected = routed.score([context.rstrip() for context in contexts], ["\nred"] * len(chats), chosen)
    assert [score for score, _ in scores] == pytest.approx(expected, abs=1e-4)
    assert model.get_model_info()["mean_layers"] == sum(map(sum, chosen)) / len(chats)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("root"), random.Random(0)
    (folder / "piqa").mkdir()
    rows = [
        dict(zip(("goal", "sol1", "sol2"), rng.sample(tiny.WORDS, 3), strict=True), label=row % 2) for row in range(30)
    ]
    planted.save(folder / "piqa/validation.jsonl", rows)
    return str(folder)


def test_the_out_of_domain_table(lm, theirs, root):
    routed = RoutedLM(lm.replicas, planted.random_policy())
    table = out_of_domain.compare(routed, ["PIQA", "AIME24", "AGIEval"], root=root, limit=25)
    with out_of_domain.local_data(root):
        tasks = list(TaskManager().load("piqa")["tasks"].values())
    for method, model in (("dense", theirs), ("routed", HarnessLM(pretrained=routed))):
        found = lm_eval.simple_evaluate(
            model, tasks=tasks, limit=25, bootstrap_iters=0, task_manager=TaskManager(include_defaults=False)
        )
        assert table["PIQA"][method] == pytest.approx(100 * found["results"]["piqa"]["acc,none"])
    assert table["PIQA"]["n"] == 25 and table["PIQA"]["mean_layers"] != 4
    assert "AIME24: not run (the data folder has no AIME_2024)" in out_of_domain.describe(table)


WITHOUT_TORCH = """
import runpy
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest, **named: None if name == "torch" else find(name, *rest, **named)
runpy.run_module("drllm_jax.harness", run_name="__main__")
"""


def test_the_command_without_torch(finished, data, tmp_path):
    task = {
        "task": "planted",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": data}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "{{choices.index(answer)}}",
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "planted.yaml").write_text(json.dumps(task))
    flags = [
        "--tasks",
        "planted",
        "--include_path",
        tmp_path,
        "--limit",
        40,
        "--output_path",
        tmp_path / "out",
    ]
    tiny.succeed("-c", WITHOUT_TORCH, "--model", "drllm", "--model_args", f"run={finished}", *flags)
    found = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())
    assert found["results"]["planted"]["acc,none"] > 0.8 and 3 < found["config"]["mean_layers"] < 4
