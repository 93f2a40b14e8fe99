import pathlib
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import torch
from flax import nnx

from drllm_jax import RoutedLM
from drllm_jax.errors import InputError
from tests import classifier, planted, tiny, vocabularies

ROUTE, DENSE = (1, 0, 2, 1), (1, 1, 1, 1)


@pytest.fixture
def labelled(model, tmp_path_factory):
    return classifier.run(model, tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def gated(lm):
    return RoutedLM(lm.replicas, tiny.random_gates([ROUTE]))


@pytest.fixture(scope="module")
def reference(gated, stocks):
    return tiny.unrolled(stocks("llama"), ROUTE, gated.policy.gates.scales[0])


def test_gates_apply_until_routes_override_them(gated, reference, stocks):
    (prompt, continuation), base = tiny.random_prompts([9, 3]), stocks("llama")
    (reply,) = gated.generate([prompt], 6)
    assert (reply.route, reply.token_ids) == (ROUTE, tiny.greedy(reference, prompt, 6))
    routes = [*gated.plans([prompt]), ROUTE, DENSE]
    expected = [tiny.logprob(model, prompt, continuation) for model in (reference, tiny.unrolled(base, ROUTE), base)]
    assert gated.score([prompt] * 3, [continuation] * 3, routes) == pytest.approx(expected, abs=1e-3)


def test_the_module_runs_under_jit_and_grad(gated, reference):
    tokens = jnp.array(tiny.random_prompts([9]))
    assert isinstance(gated.model, nnx.Module)

    def loss(model):
        output = model(tokens)
        return output.logits[0, -1, 5], output

    (_, output), gradients = nnx.jit(nnx.value_and_grad(loss, has_aux=True))(gated.model)
    np.testing.assert_allclose(output.logits, reference(torch.tensor(tokens.tolist())).logits.detach(), atol=1e-3)
    assert output.routes.tolist() == [list(ROUTE)]
    moved = np.abs(gradients["policy"].get_value().gates.scales[0]).sum((1, 2)) > 0
    assert moved.tolist() == [count > 0 for count in ROUTE]


def test_any_iterable_or_array_serves_as_input(lm):
    prompts = tiny.random_prompts([5, 5])
    replies, scores = lm.generate(prompts, 3), lm.score(prompts, [[7, 8]] * 2)
    for convert in (
        iter,
        jnp.array,
        np.array,
        torch.tensor,
        lambda rows: map(jnp.array, rows),
        lambda rows: map(iter, rows),
    ):
        assert lm.generate(convert(prompts), 3, convert([DENSE] * 2)) == replies
        assert lm.score(convert(prompts), convert([[7, 8]] * 2)) == scores
    for limit in (np.int64(3), jnp.array(3), jnp.array([3, 3]), iter([3, 3])):
        assert lm.generate(prompts, limit) == replies
    for stop in (None, "", [None, ["never"]], iter(["never"]), {"never"}):
        assert lm.generate(prompts, 3, stop=stop) == replies
    assert lm.route(text for text in ("red", "cat")) == [DENSE] * 2
    assert lm.score(np.array(["red"]), iter([" cat"])) == lm.score(["red"], [" cat"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate(None), "list of prompts"),
        (lambda lm: lm.generate(jnp.array([3, 4])), "list of prompts"),
        (lambda lm: lm.generate([[0.5]]), "text, token ids or chat messages"),
        (lambda lm: lm.generate([None]), "text, token ids or chat messages"),
        (lambda lm: lm.generate(["red"], None), "max_new_tokens"),
        (lambda lm: lm.generate(["red"], stop=[1]), "stop takes strings"),
        (lambda lm: lm.generate(["red"], routes=3), "list of routes"),
        (lambda lm: lm.stream(["red", "cat"]), "text, token ids or chat messages"),
        (lambda lm: lm.classify(["red"]), "no task"),
    ],
)
def test_bad_input(lm, call, message):
    with pytest.raises(InputError, match=message):
        call(lm)


@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_a_stream_joins_to_the_reply(kind, tmp_path):
    lm = RoutedLM.from_pretrained(vocabularies.KINDS[kind](tmp_path), dtype="float32")
    prompts, count = vocabularies.texts(12, 4, seed=0), 0
    for prompt, free in zip(prompts, lm.generate(prompts, 16), strict=True):
        stop = [free.text[8:11], "\n"]
        pieces = list(lm.stream(prompt, 16, stop=stop))
        assert "".join(pieces) == lm.generate([prompt], 16, stop=stop)[0].text and all(pieces)
        count += len(pieces)
    assert count > 2 * len(prompts)
    sampled = lm.generate(["red"], 8, [ROUTE], temperature=1.0, seed=3)[0].text
    assert "".join(lm.stream("red", 8, ROUTE, temperature=1.0, seed=3)) == sampled
    chat = [{"role": "user", "content": "red"}]
    assert lm.score([chat], ["Lima"]) == lm.score([chat], [lm.tokenizer.chat_reply(chat, "Lima")[0]])


def test_a_tokeniser_that_does_not_fit_is_refused(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(InputError, match="does not fit the model"):
        RoutedLM.from_pretrained(folder)


def test_classify_reproduces_the_report(labelled):
    workdir, texts = labelled
    rows = [row for row in planted.lines(workdir / "eval/predictions.jsonl") if row["method"] == "routed"]
    expected = [row["output"] for row in rows]
    assert len(set(expected)) > 1
    for lm in (RoutedLM.from_run(workdir), RoutedLM.from_pretrained(workdir / "export", dtype="float32")):
        assert lm.classify(iter(texts)) == expected and lm.classify([]) == []
    dense = [row["output"] for row in planted.lines(workdir / "eval/predictions.jsonl") if row["method"] == "dense"]
    assert lm.classify(texts, [DENSE] * len(texts)) == dense != expected
    assert RoutedLM.from_run(workdir, routers="gates").policy.gates
    with pytest.raises(InputError, match="list of texts"):
        lm.classify("red")


def _change_one_weight(folder):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][77, 3] += 1
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_change_one_weight, "another model"),
        (lambda folder: (folder / "chat_template.jinja").write_text(vocabularies.CHATML), "another tokeniser"),
        (lambda folder: (folder / "generation_config.json").write_text('{"eos_token_id": 7}'), "another tokeniser"),
    ],
)
def test_from_run_notices_a_changed_model(labelled, model, tmp_path, change, message):
    folder = pathlib.Path(shutil.copytree(model, tmp_path / "moved"))
    RoutedLM.from_run(labelled[0], base=folder)
    change(folder)
    with pytest.raises(InputError, match=message):
        RoutedLM.from_run(labelled[0], base=folder)
