"""`python -m benchmarks.layers FOLDER [CASE ...]` measures cases, and writes the page from all in FOLDER."""

import concurrent.futures
import json
import sys
from pathlib import Path

from benchmarks.layers import page, recurrences, whole
from benchmarks.layers.peers import PEERS
from benchmarks.steps import ways
from benchmarks.steps.measuring import _in_a_new_process
from benchmarks.suites import machine

CASES = dict.fromkeys(PEERS, whole.measure) | dict.fromkeys(recurrences.RULES, recurrences.measure)
PACKAGES = "jax", "llvmlite", "torch", "transformers", "xlstm"


def _rows(case, chunks):
    if case.startswith("RWKV"):
        ways.start_xla_with_spare_threads()
    return CASES[case](case, chunks)


def measured(case):
    """XLA can crash in jax-linear-attention's chunks of 32, so a case that fails is tried without them."""
    try:
        return {"rows": _in_a_new_process(_rows, case, (16, 32, 64)), "crashed": False}
    except (concurrent.futures.BrokenExecutor, TimeoutError):
        return {"rows": _in_a_new_process(_rows, case, (16, 64)), "crashed": True}


def main(folder, cases):
    folder.mkdir(parents=True, exist_ok=True)
    paths = {case: folder / f"{case}.json" for case in CASES}
    for case in cases or CASES:
        paths[case].write_text(json.dumps(measured(case)))
    results = {case: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}
    page.write(results, machine(PACKAGES))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
