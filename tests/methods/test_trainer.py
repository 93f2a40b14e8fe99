import itertools
import json

import numpy as np
import pytest
import torch

from drllm_jax.engine.replicas import Replicas
from drllm_jax.methods import backprop, batches, gates, trainer
from drllm_jax.methods.batches import Lesson
from drllm_jax.model import backend
from drllm_jax.model.source import Source
from drllm_jax.storage import Folder
from drllm_jax.store.checkpoints import Progress
from tests import tiny
from tests.methods import taught

ROUTE = (1, 0, 1, 1)


@pytest.fixture(scope="module")
def replicas(model):
    return Replicas(Source(model), "float32")


def autograd(stock, scales, lessons):
    scales = torch.tensor(scales, requires_grad=True)
    gated, total = tiny.unrolled(stock, ROUTE, scales), 0
    for prompt, replies, gold in lessons:
        logits = [gated(torch.tensor([prompt + reply]), use_cache=False).logits[0] for reply in replies]
        sums = torch.stack(
            [
                own[len(prompt) - 1 : -1].log_softmax(-1)[range(len(reply)), list(reply)].sum()
                for own, reply in zip(logits, replies, strict=True)
            ]
        )
        total = total - (sums[0] if len(replies) == 1 else (sums / 4).log_softmax(0)[gold] + 0.02 * sums[gold])
    loss = total / sum(len(replies[0]) if len(replies) == 1 else 1 for _, replies, _ in lessons)
    return loss.item(), torch.autograd.grad(loss, scales)[0].numpy()


def check_gradient(replicas, stock, lessons):
    scales = tiny.random_scales()
    loop = gates.trainer_for(replicas, scales, taught.RECIPE)
    loss, gradient = loop.gradient(loop.initial, ROUTE, lessons)
    expected_loss, expected = autograd(stock, scales, lessons)
    found = loop.unflatten(gradient)
    assert loss == pytest.approx(expected_loss, abs=1e-3)
    np.testing.assert_allclose([own["channel"] for own in found], expected, atol=2e-4)
    np.testing.assert_allclose([own["sublayer"][:, 0] for own in found], (expected * scales).sum(-1), atol=1e-3)
    assert np.abs(expected).max() > 0.01 and not expected[1].any()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_gradients_are_autograds(folders, stocks, family):
    check_gradient(Replicas(Source(folders(family)), "float32"), stocks(family), taught.mixed())


def test_gradients_are_the_same_when_memory_is_short(replicas, stocks, monkeypatch):
    """The long reply goes alone, is rematerialised, and has its logits made in blocks."""
    monkeypatch.setattr(backend, "working_bytes", lambda _: 2**16)
    prompt, reply = map(tuple, tiny.random_prompts([3, 600]))
    check_gradient(replicas, stocks("llama"), [*taught.mixed(), Lesson(prompt, (reply,))])


def test_a_tape_holds_no_weights(replicas):
    engine, batch = replicas.engines[0], batches.assemble(taught.mixed(), share_prefixes=True)
    own = gates.trainer_for(replicas, tiny.random_scales(), taught.RECIPE).initial[0]
    x = np.zeros((*batch.tokens.shape, tiny.WIDTH), np.float32)
    _, tape = backprop.forward(engine.layers[0], own, np.float32(1), x, batch.context, gates.Gating(), True)
    matrices = {leaf.shape for leaf in engine.layers[0].leaves if leaf.ndim == 2}
    assert matrices.isdisjoint(leaf.shape for leaf in tape.pullback.leaves if leaf is not None)


def test_batches_cover_an_epoch_and_fill_one_size():
    lessons = [Lesson((0, 5, 6, *prompt), ((7, 8),)) for prompt in tiny.random_prompts(list(range(4, 20)) * 20)]
    groups = list(itertools.islice(batches.stream(lessons, 16, [0]), 30))
    assert sorted([lesson for group in groups for lesson in group][:320]) == sorted(lessons)
    real = np.array([batches.assemble(group, share_prefixes=True).real for group in groups])
    assert real.mean() > 0.93 and 12 < np.mean(list(map(len, groups))) < 22


def test_training_keeps_the_best_check_and_stops_when_it_overfits(replicas, tmp_path):
    lessons = taught.constant(7)
    loop = gates.trainer_for(replicas, np.ones((4, 2, tiny.WIDTH), np.float32), taught.RECIPE)
    options = {"steps": 64, "batch_size": 4, "seed": 0, "progress": Progress(Folder(tmp_path), "p"), "title": ""}
    learned = loop.fit(lessons, lessons[:4], (1, 1, 1, 1), **options)
    assert (
        learned.history[-1]["step"] == 64
        and learned.history[-1]["validation_loss"] < learned.history[0]["validation_loss"] / 5
    )
    misled = loop.fit(lessons, [Lesson(lesson.prompt, ((9,), (7,))) for lesson in lessons], (1, 1, 1, 1), **options)
    assert misled.history[-1]["step"] < 64
    np.testing.assert_array_equal(trainer.flatten(misled.params), trainer.flatten(loop.initial))


def test_the_layer_whose_loss_costs_least_is_dropped(replicas, tmp_path):
    scales = np.ones((4, 2, tiny.WIDTH), np.float32)
    scales[2] = 0
    prompts = tiny.random_prompts([6] * 8)
    teacher = tiny.unrolled(tiny.stock(replicas.source.folder), (1, 1, 0, 1))
    lessons = [Lesson(tuple(prompt), (tuple(tiny.greedy(teacher, prompt, 3)),)) for prompt in prompts]
    options = {"steps": 8, "batch_size": 4, "seed": 0, "progress": Progress(Folder(tmp_path), "p"), "title": ""}
    trained = gates.trainer_for(replicas, scales, taught.RECIPE).fit(lessons, lessons, (1,) * 4, drop=1, **options)
    assert trained.route == (1, 1, 0, 1) and {entry["layers"] for entry in trained.history} == {3}


def test_resuming_in_the_middle_of_a_drop_changes_nothing(replicas, tmp_path, monkeypatch):
    expected = taught.train(replicas, tmp_path / "whole")
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    save = Progress.save

    def interrupt(self, arrays, notes):
        if notes["step"] == 5:
            save(self, arrays, notes)
            raise KeyboardInterrupt

    monkeypatch.setattr(Progress, "save", interrupt)
    with pytest.raises(KeyboardInterrupt):
        taught.train(replicas, tmp_path / "cut")
    assert taught.train(replicas, tmp_path / "cut") == expected


def test_a_mesh_gives_the_same_gates(replicas, model, tmp_path):
    route, params, _ = json.loads(tiny.succeed("-m", "tests.methods.taught", model, tmp_path / "mesh", devices=4))
    expected = taught.train(replicas, tmp_path / "one")
    assert route == expected[0] and sum(route) == 2
    np.testing.assert_allclose(params, expected[1], atol=1e-3)


@pytest.mark.parametrize("length", [1030, 1550])
def test_a_long_shared_prefix_leaves_batches_whole(length):
    lessons = [Lesson((5,) * length + tuple(prompt), ((7,),)) for prompt in tiny.random_prompts([6] * 16)]
    assert list(batches.packed(lessons, 1024, 16)) == [lessons]
    assert len(next(batches.stream(lessons, 16, [0]))) == 16
