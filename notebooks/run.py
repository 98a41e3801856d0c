"""Runs notebooks whole, and saves their outputs in them: python notebooks/run.py notebooks/*.ipynb

Progress bars and warnings are left out, since they hold one machine's times and paths. `own_cell` plots
times, so run that on an idle machine.
"""

import sys
from pathlib import Path

import nbclient
import nbformat


def is_result(output):
    """A progress bar is a widget, or rich's HTML."""
    is_progress_bar = output.get("data", {}).keys() & {
        "application/vnd.jupyter.widget-view+json",
        "text/html",
    }
    return not is_progress_bar and output.get("name") != "stderr"


def run(path):
    notebook = nbformat.read(path, as_version=4)
    metadata = nbformat.from_dict(notebook.metadata)
    nbclient.execute(notebook, record_timing=False, coalesce_streams=True)
    notebook.metadata = metadata
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = list(filter(is_result, cell.outputs))
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(Path(name))
