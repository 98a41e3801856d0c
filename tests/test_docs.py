"""The examples in the README, the manual and the notebooks run as they stand."""

import json
import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run_blocks(blocks):
        monkeypatch.chdir(tmp_path)
        Path("example.py").write_text("\n".join(blocks), encoding="utf-8")
        return runpy.run_path("example.py")

    return run_blocks


@pytest.mark.parametrize(
    ("page", "name", "shape"),
    [
        ("README.md", "ys", (3, 50, 16)),
        ("docs/sequences.md", "summary", (4, 32)),
        ("docs/cells.md", "backward_h", (4, 16)),
        ("docs/training.md", "guess", (5,)),
    ],
)
def test_page(page, name, shape, run):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S)
    assert run(blocks)[name].shape == shape


def test_notebook(run):
    cells = json.loads((ROOT / "notebooks/own_cell.ipynb").read_text(encoding="utf-8"))["cells"]
    assert run("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")["accuracy"] > 0.95
