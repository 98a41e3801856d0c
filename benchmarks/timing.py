"""Times jobs in turns, so that a noisy machine treats them alike, and checks that they agree."""

import statistics
import time
from typing import NamedTuple

import numpy as np

REST = 0.05  # seconds between turns, for the last contender's threads to stop spinning


class Timing(NamedTuple):
    seconds: float
    first_call: float  # includes compilation
    memory: int | None


def seconds_of(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def in_turns(runs, rounds=5, turn=0.08, rest=REST):
    """Each function's seconds a call: the median over rounds of its median in a turn."""
    medians = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(rest)
            times, end = [], time.perf_counter() + turn
            while not times or time.perf_counter() < end:
                times.append(seconds_of(run))
            medians[name].append(statistics.median(times))
    return {name: statistics.median(values) for name, values in medians.items()}


def check_agreement(jobs, real, tolerance):
    """Compares every job's outputs and input gradients at `real` steps with those of the first."""
    (first, expected), *others = ((name, job.results()) for name, job in jobs.items())
    for name, results in others:
        for got, want in zip(results, expected, strict=True):
            error = np.linalg.norm(got[real] - want[real]) / np.linalg.norm(want[real])
            if not error < tolerance:
                raise AssertionError(f"{name} differs from {first} by {error:.1e}, more than {tolerance}")


def compare(jobs, real, tolerance):
    first_calls = {name: seconds_of(job.run) for name, job in jobs.items()}
    check_agreement(jobs, real, tolerance)
    seconds = in_turns({name: job.run for name, job in jobs.items()})
    return {name: Timing(seconds[name], first_calls[name], job.memory()) for name, job in jobs.items()}
