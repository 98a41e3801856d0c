"""Times seqjax beside every installed peer, and writes docs/benchmarks.md and docs/benchmarks.png."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import tyro

SUITES = (
    "ragged",
    "dense",
    "unfused",
    "drawn",
    "avx2",
    "options",
    "streaming",
    "first_call",
    "scaling",
    "tagger",
)
AVX2_ONLY = {
    "SEQJAX_ISA": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
}


def main(
    suites: tuple[str, ...] = SUITES,
    seed: int | None = None,
    results: Path = Path("runs/benchmarks"),
    docs: Path = Path("docs"),
):
    """Times seqjax beside every installed peer, each suite in a process of its own.

    Args:
        suites: What to run. The report also covers what earlier runs left in `results`.
        seed: Draws the shapes of the suite "drawn". By default a new one, which is printed.
        results: Where each suite's measurements go, as JSON.
        docs: Where benchmarks.md and benchmarks.png go.
    """
    if unknown := set(suites) - set(SUITES):
        sys.exit(f"The suites are {', '.join(SUITES)}; got {', '.join(unknown)}.")
    seed = random.randrange(10**6) if seed is None else seed
    print(f"seed {seed}", flush=True)
    results.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        command = [sys.executable, "-m", "benchmarks.suites", suite, str(seed), results / f"{suite}.json"]
        subprocess.run(command, env=os.environ | (AVX2_ONLY if suite == "avx2" else {}), check=True)

    from benchmarks import report

    paths = {suite: results / f"{suite}.json" for suite in SUITES}
    report.write(
        {suite: json.loads(path.read_text()) for suite, path in paths.items() if path.exists()}, docs
    )


tyro.cli(main)
