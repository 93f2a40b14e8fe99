import itertools

import hypothesis
import hypothesis.strategies as st
import numpy as np

from drllm_jax import routes


@hypothesis.given(st.integers(1, 12), st.randoms(use_true_random=False))
def test_any_walk_of_moves_stays_legal(layers, rng):
    route = routes.dense(layers)
    while options := routes.moves(route):
        assert len(set(options)) == len(options)
        before, route = route, rng.choice(options)
        assert set(route) <= {0, 1, 2} and any(route)
        assert all(count or len(list(run)) <= 2 for count, run in itertools.groupby(route))
        assert sum(route) - sum(before) in (-2, -1, 1)


def test_the_moves_of_the_dense_route():
    found = {routes.to_digits(route) for route in routes.moves((1, 1, 1))}
    assert found == {"011", "101", "110", "211", "121", "112", "001", "100"}


def test_spellings():
    assert routes.parse("1021") == routes.parse(np.array([1, 0, 2, 1])) == (1, 0, 2, 1)
    assert routes.describe((1, 0, 2, 1)) == "skip 1, repeat 2"
