"""Times seqjax in this checkout and in another, in turns: `python -m benchmarks.against PATH`."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import tyro

HERE = Path(__file__).resolve().parent


class Worker:
    """A process that imports seqjax from one checkout."""

    def __init__(self, checkout):
        self.checkout = checkout
        self.process = subprocess.Popen(
            [sys.executable, "-B", "-P", HERE / "against_worker.py"],
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, case):
        print(case, file=self.process.stdin, flush=True)

    def answer(self):
        if not (line := self.process.stdout.readline()):
            sys.exit(f"The worker for {self.checkout} failed; its error is above.")
        return json.loads(line)

    def cases(self):
        greeting = self.answer()
        if not Path(greeting["package"]).is_relative_to(self.checkout):
            sys.exit(f"{self.checkout} must be a checkout of seqjax; Python found {greeting['package']}.")
        return greeting["cases"]


def in_turns(case, workers, rounds):
    """Each worker's seconds in each round."""
    for worker in workers:  # both compile at once
        worker.ask(case)
    for worker in workers:
        worker.answer()
    seconds = {worker: [] for worker in workers}
    for number in range(rounds):
        for worker in workers[::-1] if number % 2 else workers:
            worker.ask(case)
            seconds[worker].append(worker.answer())
    return seconds.values()


def main(path: Path, /, only: str = "", rounds: int = 6):
    """Prints this checkout's time over that of another, for dense, ragged, unfused and streaming cases.

    Args:
        path: The other checkout.
        only: Times just the cases whose name has this text.
        rounds: The turns of each checkout on a case.
    """
    workers = [Worker(HERE.parent), Worker(path.resolve())]
    ours, theirs = (worker.cases() for worker in workers)
    cases = [case for case in ours if case in theirs and only in case]
    if not cases:
        sys.exit(f"No case that both checkouts have is named with {only!r}.")
    print("| case | here, ms | there, ms | here / there | its range over the rounds |\n|---|---|---|---|---|")
    medians = {}
    for case in cases:
        here, there = in_turns(case, workers, rounds)
        ratios = [a / b for a, b in zip(here, there, strict=True)]
        medians[case] = statistics.median(ratios)
        times = " | ".join(f"{1e3 * statistics.median(seconds):.3f}" for seconds in (here, there))
        print(f"| {case} | {times} | {medians[case]:.2f} | {min(ratios):.2f}-{max(ratios):.2f} |", flush=True)
    for worker in workers:
        worker.process.communicate()
    worst, mean = max(medians, key=medians.get), statistics.geometric_mean(medians.values())
    print(f"\nGeometric mean {mean:.2f}; below 1 is faster here. Highest: {medians[worst]:.2f}, {worst}.")


if __name__ == "__main__":
    tyro.cli(main)
