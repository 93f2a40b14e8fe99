from drllm_jax import routes
from drllm_jax.inference.rollouts import Rollout
from drllm_jax.search.labels import best_route
from drllm_jax.search.sweep import Screening
from drllm_jax.tasks.graders import Verdict

DENSE = routes.dense(20)


def test_screening_keeps_what_helps_and_what_is_mild():
    helpful, mild = routes.edited(DENSE, [7], 2), routes.edited(DENSE, [11], 0)

    def rollout(route, question):
        margin = {DENSE: -1, mild: -1.1, helpful: 3 if question % 2 else -9}.get(route, -6)
        return Rollout(route, Verdict.CORRECT if margin > 0 else Verdict.WRONG, min(margin, 0), margin)

    screening, start, menus = Screening(20, questions=32, survivors=4), 0, []
    for end, keep in screening.rounds:
        menus.append(screening.menu)
        screening.narrow([[rollout(route, q) for route in screening.menu] for q in range(start, end)], keep)
        start = end
    assert len(menus[0]) == 41 and any(len(routes.edits(route)) == 2 for route in menus[-1])
    assert len(screening.menu) == 5 and {DENSE, helpful, mild} <= set(screening.menu)


def test_the_label_is_the_shortest_correct_route():
    verdicts = {"1111": "correct", "1021": "correct", "0011": "wrong"}
    rollouts = [Rollout(routes.parse(digits), Verdict(verdict)) for digits, verdict in verdicts.items()]
    assert best_route(rollouts) == (1, 1, 1, 1)
    assert best_route([*rollouts, Rollout((1, 1, 0, 1), Verdict.CORRECT)]) == (1, 1, 0, 1)
    assert best_route(rollouts[2:]) is None
