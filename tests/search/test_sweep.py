from drllm_jax import routes
from drllm_jax.engine.rollouts import Rollout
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
        menus.append(screening.next_routes)
        screening.narrow([[rollout(route, q) for route in screening.next_routes] for q in range(start, end)], keep)
        start = end
    assert len(menus[0]) == 41 and any(len(routes.edits(route)) == 2 for route in menus[-1])
    assert len(screening.next_routes) == 5 and {DENSE, helpful, mild} <= set(screening.next_routes)
