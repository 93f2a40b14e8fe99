import hypothesis
import hypothesis.strategies as st
import numpy as np

from drllm_jax import buckets
from drllm_jax.engine import forest
from drllm_jax.engine.forest import Forest


def test_the_worked_example():
    trees = Forest.of([(1, 2, 4), (5,), (1, 2, 3), (1, 2)])
    assert trees.token.tolist() == [1, 2, 3, 4, 5]
    assert (trees.depth.tolist(), trees.end.tolist()) == ([0, 1, 2, 2, 0], [4, 4, 3, 4, 5])
    assert trees.paths[1, 2, 4].tolist() == [0, 1, 3]


# A sequence is a few stretches of one token each, so that sequences branch at any depth.
STRETCHES = st.lists(st.tuples(st.integers(0, 2), st.integers(1, 150)), min_size=1, max_size=4)


@hypothesis.given(st.lists(STRETCHES, min_size=1, max_size=6), st.sampled_from([128, 512]), st.sampled_from([2, 4]))
def test_each_node_sees_its_ancestors_once_and_nothing_else(stretches, largest, base):
    trees = Forest.of(tuple(token for token, count in one for _ in range(count)) for one in stretches)
    paths = {node: path[: depth + 1] for path in trees.paths.values() for depth, node in enumerate(path)}
    size = len(trees.token)
    for nodes, tile, past in forest.pieces(trees.depth, trees.end, buckets.tiles(size, largest, forest.RUN), base):
        own = np.arange(tile.end.size).reshape(tile.end.shape)
        node_of = np.concatenate([past, nodes.start + own.ravel()])
        for index in range(min(nodes.stop, size) - nodes.start):
            run = index // own.shape[1]
            above = tile.ancestors[run, index < tile.ancestor_end[run]]
            beside = own[run, (own[run] <= index) & (index < tile.end[run])]
            assert [*node_of[above], *(nodes.start + beside)] == paths[nodes.start + index].tolist()
