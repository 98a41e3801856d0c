"""The notebooks are stored as `notebooks/run.py` leaves them."""

import json
import re

import pytest
from support import ROOT

LARGEST_FILE = 200_000


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_it_keeps_its_plots_small_and_no_path_or_error(path):
    cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert all(output["output_type"] != "error" for output in outputs)
    texts = (output.get("text") or output["data"]["text/plain"] for output in outputs)
    assert not re.search(r"/\w+/", "".join(map("".join, texts)))
    assert path.stat().st_size < LARGEST_FILE
