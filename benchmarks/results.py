"""Runs the tasks on their named data sets, and writes docs/results.md."""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks import results_page

SEEDS, QUICK_SECONDS = 3, 120  # a command that is slower than this runs with one seed


def measure(command, seed, runs):
    """The metrics of `seqjax command`, with the time of the whole process. A finished run is not repeated."""
    words = shlex.split(command)
    folder = runs / "-".join([*(Path(word.removeprefix("--")).name for word in words), str(seed)])
    record = folder / "result.json"
    if not record.exists():
        if folder.exists():
            sys.exit(f"{folder} is not a finished run of this command. Move it, or choose other --runs.")
        print(f"seqjax {command} --seed {seed}", flush=True)
        runs.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=runs) as scratch:  # resuming would give a wrong time
            out, began = Path(scratch, "run"), time.perf_counter()
            arguments = [*words, "--seed", str(seed), "--out", out]
            subprocess.run([sys.executable, "-m", "seqjax", *arguments], check=True)
            metrics = json.loads((out / "metrics.json").read_text(encoding="utf-8"))
            (out / record.name).write_text(json.dumps(metrics | {"seconds": time.perf_counter() - began}))
            out.rename(folder)
    return json.loads(record.read_text()) | {"folder": folder}


def main(only: tuple[str, ...] = (), runs: Path = Path("runs/results"), docs: Path = Path("docs")):
    """Runs every command of the results page, and writes the page.

    Args:
        only: Run just these sections, such as music or tag, and print them in place of writing the page.
        runs: Where the runs go. Those already there are used again, so delete it to start afresh.
        docs: Where results.md goes.
    """

    def seeds_of(command):
        first = measure(command, 0, runs)
        more = range(1, SEEDS) if first["seconds"] < QUICK_SECONDS else ()
        return [first, *(measure(command, seed, runs) for seed in more)]

    if unknown := set(only) - set(results_page.SECTIONS):
        sys.exit(f"The sections are {', '.join(results_page.SECTIONS)}; got {', '.join(unknown)}.")
    if only:
        print(*(results_page.SECTIONS[name](seeds_of) for name in only), sep="\n")
    else:
        (docs / "results.md").write_text(results_page.page(seeds_of), encoding="utf-8")


if __name__ == "__main__":
    tyro.cli(main)
