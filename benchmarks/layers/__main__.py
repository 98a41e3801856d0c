"""`python -m benchmarks.layers FOLDER [CASE ...]` measures cases, and writes the page from all in FOLDER."""

import concurrent.futures
import json
import os
import sys
from pathlib import Path

from benchmarks.layers import page, recurrences, whole
from benchmarks.layers.peers import PEERS
from benchmarks.steps.measuring import _in_a_new_process
from benchmarks.suites import machine
from seqjax.engine.backends.cpu.host import thread_count

CASES = dict.fromkeys(PEERS, whole.measure) | dict.fromkeys(recurrences.RULES, recurrences.measure)
PACKAGES = "jax", "llvmlite", "torch", "transformers", "xlstm"


def measured(case):
    """XLA can crash in jax-linear-attention's chunks of 32, so a case that fails is tried without them."""
    # That package's RWKV-7 runs several triangular solves at once, which hang if they take all XLA's threads.
    os.environ["PJRT_NPROC"] = str(max(thread_count(), 8 if case.startswith("RWKV") else 1))
    try:
        return {"rows": _in_a_new_process(CASES[case], case, (16, 32, 64)), "crashed": False}
    except (concurrent.futures.BrokenExecutor, TimeoutError):
        return {"rows": _in_a_new_process(CASES[case], case, (16, 64)), "crashed": True}


def main(folder, cases):
    folder.mkdir(parents=True, exist_ok=True)
    paths = {case: folder / f"{case}.json" for case in CASES}
    for case in cases or CASES:
        paths[case].write_text(json.dumps(measured(case)))
    results = {case: json.loads(path.read_text()) for case, path in paths.items() if path.exists()}
    page.write(results, machine(PACKAGES))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
