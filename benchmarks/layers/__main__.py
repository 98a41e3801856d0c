"""`python -m benchmarks.layers FOLDER [CASE ...]` measures cases, and writes the page from all in FOLDER."""

import json
import sys
from pathlib import Path

from benchmarks.layers import page
from benchmarks.layers.measuring import CASES, measured
from benchmarks.suites import machine

PACKAGES = "jax", "llvmlite", "torch", "transformers", "xlstm"


def main(folder, cases):
    folder.mkdir(parents=True, exist_ok=True)
    paths = {case: folder / f"{case}.json" for case in CASES}
    for case in cases or CASES:
        paths[case].write_text(json.dumps(measured(case)))
    results = {case: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}
    page.write(results, machine(PACKAGES))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
