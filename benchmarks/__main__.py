"""Times seqjax beside every installed peer, and writes docs/benchmarks.md, and the other pages of figures."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import tyro

from benchmarks import report, steps
from benchmarks.steps import page

LAYER_SUITES = (
    "ragged",
    "dense",
    "unfused",
    "drawn",
    "avx2",
    "options",
    "short",
    "streaming",
    "first_call",
    "scaling",
    "tagger",
)
SUITES = (*LAYER_SUITES, *steps.SUITES, "fuse")
AVX2_ONLY = {
    "SEQJAX_ISA": "avx2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "OPENBLAS_CORETYPE": "Haswell",
}


def main(
    suites: tuple[str, ...] = SUITES,
    seed: int | None = None,
    results: Path = Path("runs/benchmarks"),
    docs: Path = Path("docs"),
):
    """Times seqjax beside every installed peer, each suite in a process of its own.

    Args:
        suites: What to run. A page is rewritten if one of its suites ran, and also covers what earlier
            runs left in `results`.
        seed: Draws the shapes of the suite "drawn". By default a new one, which is printed.
        results: Where each suite's measurements go, as JSON.
        docs: Where benchmarks.md, benchmarks.png, steps.md and others.md go.
    """
    if unknown := set(suites) - set(SUITES):
        sys.exit(f"The suites are {', '.join(SUITES)}; got {', '.join(unknown)}.")
    seed = random.randrange(10**6) if seed is None else seed
    print(f"seed {seed}", flush=True)
    results.mkdir(parents=True, exist_ok=True)
    for suite in suites:
        if suite in LAYER_SUITES:
            arguments = ["benchmarks.suites", suite, str(seed), results / f"{suite}.json"]
        elif suite == "fuse":
            arguments = ["benchmarks.fuse", docs]
        else:
            arguments = ["benchmarks.steps", suite, results]
        environment = os.environ | (AVX2_ONLY if suite.endswith("avx2") else {})
        subprocess.run([sys.executable, "-m", *arguments], env=environment, check=True)

    if set(suites) & set(LAYER_SUITES):
        report.write(load(LAYER_SUITES, results), docs)
    if set(suites) & set(steps.SUITES) and (measured := load(steps.SUITES, results)):
        page.write(measured, docs)
        if faults := [text for result in measured.values() for text in page.disagreements(result)]:
            sys.exit("\n".join(faults))


def load(suites, folder):
    paths = {suite: folder / f"{suite}.json" for suite in suites}
    return {suite: json.loads(path.read_text()) for suite, path in paths.items() if path.exists()}


tyro.cli(main)
