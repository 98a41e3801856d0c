"""`python -m benchmarks.layers FOLDER [CASE ...]` measures cases, and writes the page once FOLDER has all."""

import concurrent.futures
import json
import os
import sys
from pathlib import Path

from benchmarks.layers import page, recurrences, whole
from benchmarks.layers.peers import PEERS
from benchmarks.steps.measuring import in_a_new_process
from benchmarks.suites import machine
from seqjax.engine.backends.cpu.host import thread_count

CASES = dict.fromkeys(PEERS, whole.measure) | dict.fromkeys(recurrences.RULES, recurrences.measure)
PACKAGES = "jax", "llvmlite", "torch", "transformers", "xlstm"


def measured(case):
    """XLA can crash in jax-linear-attention's chunks of 32, so a case that fails is tried without them."""
    # That package's RWKV-7 runs two triangular solves at once, which hang unless XLA has a third thread.
    os.environ["PJRT_NPROC"] = str(max(thread_count(), 3 if case.startswith("RWKV") else 1))
    try:
        return {"rows": in_a_new_process(CASES[case], case, (16, 32, 64)), "crashed": False}
    except (concurrent.futures.BrokenExecutor, TimeoutError):
        return {"rows": in_a_new_process(CASES[case], case, (16, 64)), "crashed": True}


def main(folder, cases):
    folder.mkdir(parents=True, exist_ok=True)
    paths = {case: folder / f"{case}.json" for case in CASES}
    for case in cases or CASES:
        paths[case].write_text(json.dumps(measured(case)))
    if all(path.exists() for path in paths.values()):
        page.write({case: json.loads(path.read_text()) for case, path in paths.items()}, machine(PACKAGES))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
