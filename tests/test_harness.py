import json
import random
import types

import lm_eval
import pytest
from lm_eval.api.registry import get_model

from drllm_jax import RoutedLM
from drllm_jax.errors import InputError
from drllm_jax.harness import HarnessLM
from tests import planted, tiny, vocabularies


def requests(arguments):
    return [types.SimpleNamespace(args=args) for args in arguments]


def hf(pretrained, **settings):
    return get_model("hf")(pretrained=pretrained, dtype="float32", device="cpu", **{"max_length": 48} | settings)


def assert_same_scores(ours, theirs, pairs):
    found, expected = ours.loglikelihood(requests(pairs)), theirs.loglikelihood(requests(pairs))
    assert [score for score, _ in found] == pytest.approx([score for score, _ in expected], abs=1e-3)
    assert [is_greedy for _, is_greedy in found] == [is_greedy for _, is_greedy in expected]


@pytest.fixture(scope="module", params=vocabularies.KINDS)
def folder(request, tmp_path_factory):
    return vocabularies.KINDS[request.param](tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def ours(folder):
    return HarnessLM(pretrained=folder, dtype="float32", max_length=48)


@pytest.fixture(scope="module")
def theirs(folder):
    return hf(folder)


def test_log_likelihoods_equal_the_hf_model(ours, theirs):
    specials = ours.tokenizer.all_special_tokens
    contexts = [*vocabularies.texts(70, 5, 0, specials), *vocabularies.texts(5, 60, 1), "", ""]
    pairs = list(zip(contexts, vocabularies.texts(len(contexts), 3, 2, specials), strict=True))
    pairs += [(context, ours.lm.generate([context], 1)[0].text) for context in tiny.WORDS]
    # `hf` fails on a pair that leaves the continuation no token.
    pairs = [pair for pair in pairs if pair[1] and (not pair[0] or theirs._encode_pair(*pair)[1])]
    assert len(pairs) > 70
    assert_same_scores(ours, theirs, pairs)
    texts = requests((text,) for text in vocabularies.texts(4, 80, 3))
    assert ours.loglikelihood_rolling(texts) == pytest.approx(theirs.loglikelihood_rolling(texts), abs=1e-2)


def test_a_continuation_that_one_token_swallows_is_still_scored(ours):
    ((score, _),) = ours.loglikelihood(requests([("red Lim", "a")]))
    assert score == pytest.approx(ours.lm.score(["red Lim"], ["a"])[0], abs=1e-4) and score < 0


def test_replies_equal_the_hf_model(ours, theirs):
    rng, specials = random.Random(0), ours.tokenizer.all_special_tokens
    contexts = [*vocabularies.texts(36, 6, 4, specials), *vocabularies.texts(4, 60, 5)]
    free = ours.lm.generate([ours.tok_encode(context)[-32:] for context in contexts], 16)
    asked = []
    for context, reply in zip(contexts, free, strict=True):
        # Stop strings come from what the model will write, so that most of them occur.
        start = rng.randrange(len(reply.token_ids))
        piece = ours.tokenizer.decode(reply.token_ids[start : start + 2])[rng.randint(0, 1) :]
        until = [piece or ".", *rng.sample(["\n", "e", *specials], 2)]
        asked.append((context, {"until": until, "max_gen_toks": 16}))
    asked += [("red", {"until": "a", "max_gen_toks": 16}), ("red", {"max_gen_toks": 16, "max_length": 9})]
    found = ours.generate_until(requests(asked))
    assert found == theirs.generate_until(requests(asked))
    assert sum(len(text) < len(reply.text) - 1 for text, reply in zip(found, free, strict=False)) > 20


def test_a_special_token_as_a_stop_string(ours, theirs):
    contexts = vocabularies.texts(40, 6, 6)
    special = sorted(set(ours.tokenizer.added_tokens_decoder) - ours.lm.tokenizer.stop_tokens)
    replies = zip(contexts, ours.lm.generate(contexts, 16), strict=True)
    hits = [context for context, reply in replies if set(reply.token_ids[:-4]) & set(special)][:4]
    settings = {"until": ours.tokenizer.convert_ids_to_tokens(special), "max_gen_toks": 16}
    stopped = ours.generate_until(requests((context, settings) for context in hits))
    assert hits and stopped == theirs.generate_until(requests((context, settings) for context in hits))
    assert stopped != ours.generate_until(requests((context, {"max_gen_toks": 16}) for context in hits))


@pytest.mark.parametrize(
    "arguments",
    [
        "trust_remote_code=True,revision=main,batch_size=1",
        "enable_thinking=False,add_bos_token=False,prefix_token_id=5",
        "enable_thinking=True,think_end_token=e,add_bos_token=True",
    ],
)
def test_model_args_work_as_for_the_hf_model(folder, arguments):
    settings = lm_eval.utils.simple_parse_args_string(arguments)
    ours, theirs = (
        get_model("drllm")(pretrained=folder, dtype="float32", max_length=48, **settings),
        hf(folder, **settings),
    )
    chat = [{"role": "system", "content": "sun"}, {"role": "user", "content": "red"}]
    context = ours.apply_chat_template(chat)
    assert context == theirs.apply_chat_template(chat)
    if not settings.get("enable_thinking"):  # with which `hf` refuses to score
        assert_same_scores(ours, theirs, [(context, " cat"), ("", "dog")])
    asked = requests((text, {"until": ["never"], "max_gen_toks": 12}) for text in (context, "red", "cat"))
    assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_what_cannot_be_honoured_is_refused(lm):
    with pytest.raises(InputError, match="does not take the --model_args peft"):
        HarnessLM(pretrained=lm, peft="adapter")
    with pytest.raises(InputError, match="num_beams"):
        HarnessLM(pretrained=lm).generate_until(requests([("red", {"num_beams": 2})]))


def test_gates_reach_every_kind_of_request(lm, model, stocks):
    policy = tiny.random_gates()
    reference = tiny.unrolled(stocks("llama"), (1, 0, 2, 1), policy.gates.scales[0])
    ours, theirs = HarnessLM(pretrained=RoutedLM(lm.replicas, policy)), hf(reference, tokenizer=model)
    assert_same_scores(ours, theirs, [("red cat", " dog"), ("Answer:\n", "sun"), ("", "moon")])
    asked = requests([("red cat", {"until": ["never"], "max_gen_toks": 8})])
    assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_a_chat_prompt_gets_the_route_that_generate_gives_it(lm):
    routed = RoutedLM(lm.replicas, planted.random_policy(pooling="summary"))
    chats = [[{"role": "user", "content": word}] for word in tiny.WORDS]
    model = HarnessLM(pretrained=routed)
    contexts = [model.apply_chat_template(chat) for chat in chats]
    chosen = routed.route(chats)
    assert chosen != routed.route([context.rstrip() for context in contexts])
    scores = model.loglikelihood(requests((context, "red") for context in contexts))
    expected = routed.score([context.rstrip() for context in contexts], ["\nred"] * len(chats), chosen)
    assert [score for score, _ in scores] == pytest.approx(expected, abs=1e-4)
    assert model.get_model_info()["mean_layers"] == sum(map(sum, chosen)) / len(chats)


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
    flags = ["--tasks", "planted", "--include_path", tmp_path, "--limit", 40, "--output_path", tmp_path / "out"]
    tiny.succeed(
        "-c", WITHOUT_TORCH, "--model", "drllm", "--model_args", f"run={finished}", "--trust_remote_code", *flags
    )
    found = json.loads(next(tmp_path.glob("out/*/results*.json")).read_text())
    assert found["results"]["planted"]["acc,none"] > 0.8 and 3 < found["config"]["mean_layers"] < 4
