import dataclasses

import jax
import numpy as np
import pytest

from drllm_jax.engine import decoding, forest, generation, scoring, wave
from drllm_jax.engine.core import Request
from drllm_jax.engine.sampling import GREEDY, Sampling, sample, top_two
from drllm_jax.errors import InputError
from drllm_jax.model import backend
from drllm_jax.model.attention import KV, Cache
from drllm_jax.routing.policy import Plan
from tests import tiny

PLAN = Plan((2, 1, 0, 1))


def job(prompt, count, plan=PLAN, continuations=(), **options):
    return generation.Job(Request(tuple(prompt), plan, continuations), count, lambda tokens: False, **options)


def assert_greedy(engine, stock, jobs):
    references = {route: tiny.unrolled(stock, route) for route in {one.request.plan.route for one in jobs}}
    for one, reply in zip(jobs, generation.generate(engine, jobs), strict=True):
        assert len(reply.tokens) == one.max_new_tokens
        assert reply.tokens == tiny.likeliest_tokens(references[reply.plan.route], one.request.prompt, reply.tokens)


def record(monkeypatch, owner, name):
    """The arguments of each later call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@pytest.fixture
def accelerator(monkeypatch):
    """An accelerator's bursts of steps, and its padding of tiles."""
    like = backend.ACCELERATOR
    settings = dataclasses.replace(backend.current(), burst=like.burst, tile=like.tile, least_tile=like.least_tile)
    monkeypatch.setattr(backend, "current", lambda: settings)


def test_a_large_batch_in_bursts(engine, stocks, accelerator):
    """With repeats that few rows need, and rows that finish at different times."""
    jobs = [
        job(prompt, 12 if row % 8 == 1 else 1 + row % 2 * 3, Plan((2 if row < 3 else 1, row % 2 * 2, 1, 1)))
        for row, prompt in enumerate(tiny.random_prompts(range(1, 33)))
    ]
    assert_greedy(engine, stocks("llama"), jobs)


def test_a_letter_does_not_pay_for_a_whole_burst(engine, accelerator, monkeypatch):
    steps = record(monkeypatch, decoding.Batch, "step")
    generation.generate(engine, [job([5, 6], 10)._replace(is_finished=lambda tokens: len(tokens) == 2)])
    assert len(steps) == 1


def test_the_cache_grows_instead_of_overwriting(engine, stocks, monkeypatch):
    monkeypatch.setattr(generation, "_FIRST_ROOM", 8)
    assert_greedy(engine, stocks("llama"), [job(tiny.random_prompts([56])[0], 11)])  # the first capacity is 64


def test_a_high_limit_reserves_no_cache(engine, monkeypatch):
    steps = record(monkeypatch, decoding.Batch, "step")
    short = job([5, 6], 32768)._replace(is_finished=lambda tokens: len(tokens) == 2)
    generation.generate(engine, [short])
    assert steps[0][0].capacity < 256


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_replies_that_outgrow_the_memory_wait_their_turn(engines, stocks, family, monkeypatch):
    engine, jobs = engines(family), [job(prompt, 12) for prompt in tiny.random_prompts([54, 55])]
    replies = [generation.Reply(one, 0, 0, PLAN, []) for one in jobs]
    monkeypatch.setattr(generation, "_FIRST_ROOM", 8)
    monkeypatch.setattr(backend, "working_bytes", lambda _: 2 * generation._bytes(engine, replies, 64))
    monkeypatch.setattr(generation.prefill.buckets, "groups", lambda costs, _: [slice(len(costs))] * bool(costs))
    resumed = record(monkeypatch, generation, "_resume")
    assert_greedy(engine, stocks(family), jobs)
    assert any(waiting for _, waiting, _ in resumed)


@pytest.mark.parametrize("sampling", [GREEDY, Sampling(1.0)], ids=["greedy", "sampled"])
def test_drafts_save_steps_and_never_change_a_reply(engine, sampling, monkeypatch):
    steps, plain = record(monkeypatch, decoding.Batch, "step"), job([5, 6, 7], 20, stream=3)
    right = tuple(generation.generate(engine, [plain], sampling)[0].tokens)
    drafts = [right, right[:5] + right[6:], (*right[:9], 2, 2, *right[11:]), (3,) * 30]
    counts = [len(steps)]
    for draft in drafts:
        steps.clear()
        assert tuple(generation.generate(engine, [plain._replace(expected=draft)], sampling)[0].tokens) == right
        counts.append(len(steps))
    assert counts[1] < counts[0] / 3
    together = generation.generate(engine, [plain._replace(expected=draft) for draft in drafts], sampling)
    assert {tuple(reply.tokens) for reply in together} == {right}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_scored_continuation_settles_or_drafts_the_reply(engines, family, monkeypatch):
    engine, prompt = engines(family), [5, 6, 7]
    right = generation.generate(engine, [job(prompt, 6)])[0].tokens
    steps = record(monkeypatch, decoding.Batch, "step")
    for gold, is_settled in (
        (right, True),
        ([*right, 9], True),
        ([*right[:5], 2], True),  # the wrong token is the last, and so was never fed in
        (right[:3], False),
        ([*right[:2], 2, *right[3:]], False),
        ([2, *right[1:]], False),
    ):
        steps.clear()
        assert generation.generate(engine, [job(prompt, 6, continuations=(tuple(gold),))])[0].tokens == right
        assert (not steps) == is_settled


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


def test_a_layer_that_all_rows_skip_is_not_computed(lm, monkeypatch):
    prefilled, decoded = record(monkeypatch, wave, "tile_pass"), record(monkeypatch, decoding, "cached_pass")
    lm.generate([[5, 6], [7]], 4, [(0, 1, 0, 0), (0, 2, 0, 0)])
    assert (len(prefilled), len(decoded)) == (2, 2 * 3)


def test_shared_tokens_and_layers_are_computed_once(lm, monkeypatch):
    calls = record(monkeypatch, forest, "pieces")
    lm.score([[3, 4, 5, 6], [3, 4, 5, 7]] * 2, [[9]] * 4, [(1, 1, 1, 1)] * 2 + [(1, 1, 2, 1)] * 2)
    assert [len(depth) for depth, *_ in calls] == [5, 5, 5, 5, 10]


def test_the_likeliest_of_many_is_that_of_scoring_all(engine):
    rng = np.random.default_rng(0)
    options = tuple(dict.fromkeys(tuple(rng.integers(2, 9, rng.integers(2, 4)).tolist()) for _ in range(30)))
    requests = [Request(tuple(prompt), PLAN, options) for prompt in tiny.random_prompts(range(2, 10))]
    expected = [np.argmax([one.logprob for one in scored.scores]) for scored in scoring.score(engine, requests)]
    assert [index for _, index in scoring.likeliest(engine, requests)] == expected


def test_deep_trees_get_small_tiles(monkeypatch):
    monkeypatch.setattr(backend, "current", lambda: backend.ACCELERATOR)
    assert [wave.tile_size(depth) for depth in (100, 4096, 32768)] == [8192, 4096, 512]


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
        (lambda lm: lm.score(["red"], "x"), "list of continuations"),
    ],
)
def test_bad_arguments(lm, call, message):
    with pytest.raises(InputError, match=message):
        call(lm)


@pytest.mark.parametrize("vocabulary", [7, 96, 384])
def test_top_two_is_that_of_a_sort_and_takes_the_first_of_a_tie(vocabulary):
    logits = np.random.default_rng(0).integers(-vocabulary, 0, (200, vocabulary)).astype(np.float32)
    ranked = np.sort(logits)
    assert 0 < np.sum(ranked[:, -1] == ranked[:, -2]) < len(logits)
    np.testing.assert_array_equal(top_two(logits), [logits.argmax(-1), ranked[:, -1], ranked[:, -2]])


def test_a_cache_takes_tokens_at_their_positions_and_drops_those_past_its_end():
    rng = np.random.default_rng(0)
    old, new = (KV(*rng.normal(size=(2, 2, 3, tokens, 4)).astype(np.float32)) for tokens in (6, 2))
    written = Cache.of(old).written(new, np.array([[1, 2], [5, 6]]))
    for found, expected, part in zip(written.kv, map(np.copy, old), new, strict=True):
        expected[0, :, 1:3], expected[1, :, 5] = part[0], part[1, :, 0]
        np.testing.assert_array_equal(found, expected)
