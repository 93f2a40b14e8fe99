import nbclient
import nbformat
from nbformat.v4 import new_code_cell

from tests import tiny


def small(name, model):
    """The notebook's cells, with a tiny model and a few steps of training."""
    for cell in nbformat.read(tiny.ROOT / f"notebooks/{name}.ipynb", as_version=4).cells:
        if "pipeline.execute(" in cell.source:
            yield new_code_cell("config.gates.update(min_steps=2, max_steps=2); config.routing.ship = 'gates'")
        cell.id = f"{name}-{cell.id}"
        yield cell
        if "parameters" in cell.metadata.get("tags", ()):
            yield new_code_cell(f"MODEL = {model!r}\nTRAIN, VALIDATION, TEST = 16, 8, 8")


def test_notebooks_run_at_a_small_size(model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path))
    notebooks = [list(small(name, model)) for name in ("pipeline", "explore")]
    # One kernel imports and compiles for both, and forgets the first one's names.
    cells = [*notebooks[0], new_code_cell("%reset -f"), *notebooks[1]]
    executed = nbclient.execute(nbformat.v4.new_notebook(cells=cells), cwd=str(tmp_path), timeout=400)
    outputs = [(cell.id, output) for cell in executed.cells for output in cell.get("outputs", ())]
    assert {name.split("-")[0] for name, output in outputs if "image/png" in output.get("data", {})} == {
        "pipeline",
        "explore",
    }
    assert any("gated: True" in output.get("text", "") for _, output in outputs)
