import jax
import numpy as np
import pytest

from drllm_jax import RoutedLM
from drllm_jax.errors import InputError
from drllm_jax.inference import forest
from drllm_jax.inference.sampling import Sampling, sample
from drllm_jax.model import backend
from tests import tiny


def test_stop_strings_affect_their_own_row(lm):
    prompts = ["red cat", "red cat", "blue dog"]
    free = lm.generate(prompts, 12)
    text = free[0].text
    stop = next(char for char in text[3:] if char.isascii() and char not in text[:3])
    stopped = lm.generate(prompts, 12, stop=[[stop], [], ["never"]])
    assert (stopped[0].text, stopped[0].ended_by) == (text[: text.index(stop)], "stop")
    assert len(stopped[0].token_ids) < 12
    assert stopped[1:] == free[1:]


def test_token_ids_end_with_the_stop_token(lm, monkeypatch):
    tokens = lm.generate(["red cat"], 6)[0].token_ids
    monkeypatch.setattr(lm.tokenizer, "stop_tokens", frozenset({tokens[2]}))
    (reply,) = lm.generate(["red cat"], 6)
    assert (reply.token_ids, reply.text, reply.ended_by) == (
        tokens[:3],
        lm.tokenizer.decode(tokens[:2]),
        "eos",
    )


def test_sampling_follows_its_seed(lm):
    first, again, other = (lm.generate(["red", "red"], 6, temperature=1.0, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1.0), [0.5, 0.3, 0.15, 0.05]),
        (Sampling(1.0, top_k=2), [0.625, 0.375, 0, 0]),
        (Sampling(1.0, top_p=0.9), [0.526, 0.316, 0.158, 0]),
        (Sampling(0.5), [0.685, 0.247, 0.062, 0.007]),
    ],
)
def test_sampling_distribution(sampling, expected):
    logits = np.log(np.tile([0.5, 0.3, 0.15, 0.05], (4000, 1)))
    tokens = sample(logits, np.arange(4000), np.zeros(4000, int), sampling)
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 4000, expected, atol=0.025)


def test_no_route_or_length_within_a_bucket_compiles(lm):
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("jaxpr_to_mlir_module_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    jax.clear_caches()
    lm.generate(tiny.random_prompts([20]), 3)
    assert compiled
    compiled.clear()
    for index, route in enumerate(tiny.random_routes(50)):
        lm.generate(tiny.random_prompts([14 + index % 10]), 3, [route])
    jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled


def test_a_layer_that_all_rows_skip_is_not_computed(model, monkeypatch):
    lm, calls, linear = RoutedLM.from_pretrained(model), [], backend.linear

    def counted(x, weight):
        if weight.shape == (64, 96):  # once in each pass
            jax.debug.callback(lambda: calls.append(1))
        return linear(x, weight)

    monkeypatch.setattr("drllm_jax.model.block.linear", counted)
    jax.clear_caches()
    lm.generate([[5, 6], [7]], 4, [(0, 1, 0, 0), (0, 2, 0, 0)])
    jax.effects_barrier()
    jax.clear_caches()
    assert len(calls) == 2 * 4


def test_shared_tokens_and_layers_are_computed_once(lm, monkeypatch):
    tokens, cut = [], forest.cut
    monkeypatch.setattr(forest, "cut", lambda depth, *rest: tokens.append(len(depth)) or cut(depth, *rest))
    prompts = [[3, 4, 5, 6], [3, 4, 5, 7]] * 2
    lm.score(prompts, [[9]] * 4, [(1, 1, 1, 1)] * 2 + [(1, 1, 2, 1)] * 2)
    assert tokens == [5, 5, 5, 5, 10]


def test_a_small_memory_budget_changes_no_result(lm, monkeypatch):
    prompts, routes = tiny.random_prompts([9, 3, 12, 7, 5]), tiny.random_routes(5)
    replies, scores = lm.generate(prompts, 3, routes), lm.score(prompts, prompts, routes)
    monkeypatch.setattr(backend, "working_bytes", lambda _: 40_000)
    assert lm.generate(prompts, 3, routes) == replies
    np.testing.assert_allclose(lm.score(prompts, prompts, routes), scores, atol=1e-4)


def test_nothing_to_do(lm):
    assert lm.generate([]) == lm.score([], []) == lm.route([]) == []
    assert lm.generate(["red"], 0)[0].token_ids == []
    assert lm.score(["red"], [""]) == [0.0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.generate("red"), "list of prompts"),
        (lambda lm: lm.generate([{"role": "user", "content": "hi"}]), "list of prompts"),
        (lambda lm: lm.generate([[]]), "empty"),
        (lambda lm: lm.generate([[tiny.VOCAB]]), "token ids"),
        (lambda lm: lm.generate(["red"], 5000), "context"),
        (lambda lm: lm.generate(["red"], -1), "max_new_tokens"),
        (lambda lm: lm.generate(["red"], routes=[(1, 1)]), "4 layers"),
        (lambda lm: lm.generate(["red"], routes=[(1, 1, 3, 1)]), "0, 1 or 2"),
        (lambda lm: lm.generate(["red", "cat"], routes=[(1, 1, 1, 1)]), "one entry for each"),
        (lambda lm: lm.generate(["red"], temperature=-1), "temperature"),
        (lambda lm: lm.score(["red"], "x"), "one entry for each"),
    ],
)
def test_bad_arguments(lm, call, message):
    with pytest.raises(InputError, match=message):
        call(lm)
