import nbclient
import nbformat
import pytest

from tests import tiny


@pytest.mark.parametrize("name", ["pipeline", "explore"])
def test_notebooks_run_at_a_small_size(name, model, tmp_path):
    notebook = nbformat.read(tiny.ROOT / f"notebooks/{name}.ipynb", as_version=4)
    install, settings = (
        next(i for i, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", ()))
        for tag in ("install", "parameters")
    )
    small = f"MODEL = {model!r}\nTRAIN, VALIDATION, TEST = 16, 8, 8"
    notebook.cells.insert(settings + 1, nbformat.v4.new_code_cell(small))
    notebook.cells.insert(
        install, nbformat.v4.new_code_cell(f"import os; os.environ['HF_MODULES_CACHE'] = {str(tmp_path)!r}")
    )
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=400)
    assert any("image/png" in output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ()))
