import pytest

from drllm_jax import routes
from drllm_jax.search.mcts import MCTS

DENSE = routes.dense(28)


def search(is_correct=lambda _: False, seed="a", **options):
    tree, waves = MCTS(28, seed=seed, **options), []
    while wave := tree.propose():
        waves.append(wave)
        tree.observe({route: is_correct(route) for route in wave})
    return tree, waves, [route for wave in waves for route in wave]


def nodes(node, depth=0):
    yield node, depth
    for child in node.children:
        yield from nodes(child, depth + 1)


@pytest.mark.parametrize("seed", "abc")
def test_the_tree_branches_and_deepens(seed):
    tree, waves, visited = search(seed=seed)
    assert visited[0] == DENSE and 45 < len(visited) == len(set(visited)) <= 51
    assert all(map(routes.is_legal, visited)) and len(waves[0]) > 1
    assert len(tree.root.children) > 5 and any(len(child.children) > 1 for child in tree.root.children)
    assert max(depth for _, depth in nodes(tree.root)) >= 3
    assert tree.root.visits == 51


def test_the_constants_and_the_seed_matter():
    visited = search()[2]
    assert visited == search()[2]
    for change in ({"exploration": 0.0}, {"length_penalty": 0.0}, {"seed": "b"}):
        assert search(**change)[2] != visited

    def mean_length(penalty):
        return sum(sum(route) for seed in "abcd" for route in search(seed=seed, length_penalty=penalty)[2])

    assert mean_length(30.0) < mean_length(0.0)


def test_rewards_draw_visits():
    tree, _, _ = search(lambda route: sum(route) >= 28, simulations=300, length_penalty=0.0)
    longer, shorter = ([c.visits for c in tree.root.children if (sum(c.route) > 28) == side] for side in (True, False))
    assert sum(longer) / len(longer) > 1.5 * sum(shorter) / len(shorter)


def test_early_stops():
    assert len(search(lambda route: route != DENSE)[1]) == 1
    assert len(search(lambda route: route == DENSE or sum(route) <= 26)[1]) == 1
    assert len(search(lambda route: sum(route) >= 27)[1]) == 5
