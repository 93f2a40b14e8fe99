"""Evidence from searched questions."""

import functools
import random

import numpy as np

from drllm_jax import pipeline, routes
from drllm_jax.methods import fixed, searched
from drllm_jax.routing import domain
from drllm_jax.routing.routers import Routers
from drllm_jax.runs.run import Run
from drllm_jax.search.labels import Findings
from drllm_jax.statistics import Paired
from drllm_jax.storage import Folder
from drllm_jax.store.shipped import Selection
from tests import planted, tiny


def test_a_question_is_measured_before_anything_learns_from_it():
    screened, taught = np.arange(100) < 15, []

    def learn(rows):
        taught.append(rows)
        return Routers.fixed([(0, 1), (1, 0)][len(taught) % 2], 2)

    chosen = searched.held_out_routes(learn, np.zeros((100, 2, 4), np.float32), screened)
    assert len(chosen) == 69 and not screened[list(chosen)].any()
    for row, route in chosen.items():
        unaware = sum(not rows[row] for rows in taught)
        assert not any(rows[row] for rows in taught[:unaware]) and route == [(0, 1), (1, 0)][unaware % 2]


def test_held_out_prompts_fall_back_as_shipped_ones_do():
    summaries = np.random.default_rng(0).normal(size=(100, 2, 4)).astype(np.float32)
    limits = domain.Domain.stack([domain.measure(summaries[:, layer]) for layer in range(2)])
    summaries[99] += 100
    guarded = Routers.fixed((1, 0), 2).guarded(limits)
    chosen = searched.held_out_routes(lambda _: guarded, summaries, np.zeros(100, bool))
    assert chosen.pop(99) == (1, 1) and set(chosen.values()) == {(1, 0)}


def test_the_luckiest_of_many_useless_routes_seldom_shows_a_gain(monkeypatch):
    monkeypatch.setattr(searched, "_routes", lambda routers, _, rows: [routers.fixed_route] * len(rows))
    searched_routes, unscreened, shown = [routes.dense(6), *routes.one_edit_routes(6)], np.zeros(400, bool), 0
    for seed in range(200):
        correct = np.random.default_rng(seed).integers(2, size=(400, len(searched_routes))).astype(float)
        learn = functools.partial(
            fixed.fit, Findings([], [], unscreened, searched_routes, correct, correct, 0), width=1
        )
        chosen = searched.held_out_routes(learn, None, unscreened)
        after = [correct[row, searched_routes.index(route)] for row, route in chosen.items()]
        shown += Paired.of(correct[list(chosen), 0], after).shows_gain()
    assert shown <= 14  # 5% of the runs, and sampling error


def test_repeated_questions_with_random_answers_ship_dense(model, tmp_path):
    rng, rows = random.Random(0), []
    for _ in range(150):
        question, choices = " ".join(rng.choices(tiny.WORDS, k=6)), rng.sample(tiny.WORDS, 4)
        rows += [{"question": question, "choices": choices[i:] + choices[:i], "answer": choices[0]} for i in range(4)]
    config = planted.config(model, planted.save(tmp_path / "a.jsonl", rows), routing__methods="value,fixed")
    pipeline.execute(config, str(tmp_path / "run"), ["search", "train"])
    run, selection = Run(config, str(tmp_path / "run")), Selection.read(Folder(tmp_path / "run"))
    assert selection.shipped == "dense" and set(selection.checkpoints) == {"routed", "value", "fixed"}
    assert len(run.validation) < selection.evidence["value"]["n"] <= len(run.validation) + len(run.train) / 4
