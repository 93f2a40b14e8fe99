import itertools
import types

from drllm_jax.store.keys import code_digest


def test_only_what_runs_counts_as_code(tmp_path):
    numbers = itertools.count()

    def named(source):
        (package := tmp_path / str(next(numbers))).mkdir()
        (package / "__init__.py").touch()
        (package / "loss.py").write_text(source)
        return code_digest(types.SimpleNamespace(__file__=package / "__init__.py"))

    plain = named("def loss(x):\n    return 2 * x\n")
    assert named('"""Losses."""\n\ndef loss(\n    x,\n):\n    """Doubles."""\n    return 2*x  # twice\n') == plain
    assert named("def loss(x):\n    return 3 * x\n") != plain
