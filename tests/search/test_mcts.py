import pytest

from drllm_jax import routes
from drllm_jax.search.mcts import MCTS, Node, ucb

DENSE = routes.dense(28)
PAPER = {"simulations": 50, "exploration": 1.8, "length_penalty": 3.0, "random_child": 0.1}


def search(is_correct=lambda _: False, seed="a", layers=28, **options):
    tree, waves = MCTS(layers, seed=seed, **PAPER | options), []
    while wave := tree.propose():
        waves.append(wave)
        tree.observe({route: is_correct(route) for route in wave})
    return tree, waves, [route for wave in waves for route in wave]


def nodes(node, depth=0):
    yield node, depth
    for child in node.children:
        yield from nodes(child, depth + 1)


def test_the_score_is_the_papers():
    # 3/4 + 1.8 * sqrt(ln(20) / 4) - 3 * 5/4
    node = Node((1, 2, 1, 1), visits=4, reward=3.0)
    assert ucb(node, 20, exploration=1.8, length_penalty=3.0) == pytest.approx(0.75 + 1.557737 - 3.75)


# Each node's route, its reward and its visits.
TREE = """
11111 8/17
  11011 1/4
    11001 0/2
      11002 0/1
    11012 1/1
  11110 3/4
    12110 2/2
      12210 1/1
    11120 1/1
  21111 2/2
    21101 1/1
  11112 1/2
    11002 0/1
  00111 0/3
    00101 0/1
    00110 0/1
  11001 0/1
"""


def test_a_whole_tree():
    def is_correct(route):
        return sum(route) >= 5

    tree, waves, _ = search(is_correct, layers=5, simulations=16)
    found = [f"{'  ' * depth}{routes.to_digits(n.route)} {n.reward:.0f}/{n.visits}" for n, depth in nodes(tree.root)]
    assert found == TREE.strip().splitlines() and list(map(len, waves)) == [11, 4]
    for node, _ in nodes(tree.root):
        assert node.visits == 1 + sum(child.visits for child in node.children)
        assert node.reward == is_correct(node.route) + sum(child.reward for child in node.children)
        assert all(child.route in routes.moves(node.route) for child in node.children)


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
