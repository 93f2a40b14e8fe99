import ast

from tests import tiny

# Each may import only those before it.
ORDER = (
    *("errors", "routes", "buckets", "statistics", "storage", "tasks", "config", "routing", "model", "engine"),
    *("store", "search", "methods", "evaluate", "export", "runs", "pipeline", "dry_run", "lm", "generate"),
    *("harness", "out_of_domain", "main"),
)


def imported(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


def test_imports_point_one_way():
    package = tiny.ROOT / "drllm_jax"
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own, names = file.relative_to(package).parts[0].removesuffix(".py"), list(imported(file))
        used = {name[1] for name in names if name[0] == "drllm_jax"} - {"__version__"}
        assert used <= set(ORDER[: ORDER.index(own) + 1]), file
        if ORDER.index(own) <= ORDER.index("config"):
            assert not {name[0] for name in names} & {"jax", "flax"}, file
