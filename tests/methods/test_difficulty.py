import numpy as np

from drllm_jax import RoutedLM
from drllm_jax.engine.rollouts import Rollout
from drllm_jax.methods import difficulty, profiles
from drllm_jax.routing.domain import Domain
from drllm_jax.routing.gates import Gates
from drllm_jax.runs.run import Run
from drllm_jax.tasks.graders import Verdict
from tests import planted, tiny


def test_the_prompts_that_need_the_layers_get_them(model, data, tmp_path, monkeypatch):
    run = Run(planted.config(model, data), str(tmp_path))
    known = Domain.stack([profiles.measure(run.replicas.engines[0], run.train)])
    endings = profiles.ending(run.train, run.replicas.tokenizer)[None]
    rungs = [
        Gates(tiny.random_scales(sum(route))[None], np.float32([route]), endings, known, fallback=False)
        for route in ((1, 1, 1, 1), (1, 0, 0, 1))
    ]

    def is_hard(question):
        return "rain snow" in question.text

    def outcome(question, plan):
        return Rollout(plan.route, Verdict.WRONG if is_hard(question) and 0 in plan.route else Verdict.CORRECT)

    def run_trials(store, questions, plans, **_):
        return {name: [outcome(question, plan) for question in questions] for name, plan in plans.items()}

    monkeypatch.setattr(difficulty.trials, "run", run_trials)
    for limit, hard_ones in ((3.6, 4), (2.4, 2)):
        policy = difficulty.fit(run.store("routers"), run.train, rungs, limit)
        depths = np.sum(RoutedLM(run.replicas, policy).route([question.prompt for question in run.test]), axis=1)
        hard = np.array(list(map(is_hard, run.test)))
        assert depths.mean() <= limit and np.median(depths[hard]) == hard_ones and np.median(depths[~hard]) == 2
