"""Checks and times every variant on a GPU, beside cuDNN and Flax: `python -m benchmarks.gpu [SUITE ...]`.

Compiling takes far longer than timing, so several processes compile at once. Then they time one at a time,
while the others sleep. Every job's outputs and input gradients are first compared with cuDNN's in float64.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the processes share the GPU

import numpy as np
import torch

from benchmarks import cases, timing
from benchmarks.contenders import flax_rnn, jax_cudnn, ours, pytorch
from seqjax.engine.backends.pallas.gpu.call import REGIONS

TOLERANCES = {32: 2e-3, 16: 3e-2}  # of the error's norm, relative to the result's

# Shapes are (cell, units, rows, steps). There are as many inputs as units.
GRID = list(itertools.product(cases.STANDARD, (64, 128, 256, 512), (8, 32, 128), [100]))
ENDS = [shape for shape in GRID if shape[2] != 32]
CORNERS = [  # of the sizes at which the kernel is the default
    ("GRU", region.most_units, rows, region.fewest_steps)
    for region in REGIONS
    for rows in (1, region.most_rows)
]


class Suite(NamedTuple):
    """32 bits are each library's default, TF32 products. With 16, cuDNN gets the faster of its two types."""

    shapes: list[tuple]
    ragged: bool  # and bidirectional
    training: bool
    bits: int
    contenders: tuple[str, ...]


SUITES = {
    "ragged-training": Suite(GRID, True, True, 32, ("fused", "xla", "cuDNN", "Flax", "jax.experimental.rnn")),
    "ragged-training-16": Suite(GRID, True, True, 16, ("fused", "cuDNN")),
    "corners-training": Suite(CORNERS, True, True, 32, ("fused", "xla")),
    "dense-training": Suite(ENDS, False, True, 32, ("fused", "xla", "cuDNN", "Flax", "jax.experimental.rnn")),
    "dense-training-16": Suite(ENDS, False, True, 16, ("fused", "cuDNN")),
    "dense-forward": Suite(ENDS, False, False, 32, ("fused", "xla", "cuDNN")),
    "dense-forward-16": Suite(ENDS, False, False, 16, ("fused", "cuDNN")),
    "corners-forward": Suite(CORNERS, False, False, 32, ("fused", "xla")),
}


def case_of(suite, cell, units, rows, steps):
    """Ragged lengths are uniform from a fifth of the steps to all of them."""
    lengths = np.append(steps, np.random.default_rng(0).integers(steps // 5, steps + 1, rows - 1))
    return cases.Case(
        cell, rows, steps, units, units, bidirectional=suite.ragged, lengths=lengths if suite.ragged else None
    )


def ways_to_run(contender, suite, problem):
    precision = "BF16_BF16_F32" if suite.bits == 16 else None
    if contender == "cuDNN":
        types = [torch.float16, torch.bfloat16] if suite.bits == 16 else [torch.float32]
        return [job for dtype in types for job in pytorch.jobs(problem, suite.training, dtype).values()]
    if contender == "Flax":  # `LSTMCell` takes about 1.4 times as long as `OptimizedLSTMCell` on a GPU
        return [job for name, job in flax_rnn.jobs(problem, suite.training).items() if name != "LSTMCell"]
    if contender == "jax.experimental.rnn":
        return list(jax_cudnn.jobs(problem, suite.training).values())
    return [ours.job(problem, suite.training, implementation=contender, precision=precision)]


def prepared(name, *shape):
    """The jobs of one case, compiled, and the error of each."""
    suite = SUITES[name]
    problem = cases.make_problem(case_of(suite, *shape))
    exact = next(iter(pytorch.jobs(problem, suite.training, torch.float64).values())).results()
    jobs = {
        (contender, way): job
        for contender in suite.contenders
        for way, job in enumerate(ways_to_run(contender, suite, problem))
    }

    def error(job):
        real, pairs = problem.case.real, zip(job.results(), exact, strict=True)
        return float(np.max([np.linalg.norm((a - b)[real]) / np.linalg.norm(b[real]) for a, b in pairs]))

    errors = {key: error(job) for key, job in jobs.items()}
    torch.cuda.empty_cache()
    return jobs, errors


def timed(task, jobs, errors):
    """Each contender's milliseconds and error, in its fastest way."""
    seconds = timing.in_turns({key: job.run for key, job in jobs.items()}, rounds=3, turn=0.02)
    torch.cuda.empty_cache()
    slowest_first = sorted(seconds, key=seconds.get, reverse=True)
    return {"task": task, "results": {key[0]: (1e3 * seconds[key], errors[key]) for key in slowest_first}}


def work(tasks, together, turn):
    """Prepares tasks until the queue gives None, and times them when every process has done so."""
    timing.REST = 0  # no contender has threads that spin
    try:
        ready = [(task, *prepared(*task)) for task in iter(tasks.get, None)]
    finally:
        together.wait()
    try:
        with turn:
            return [timed(*each) for each in ready]
    finally:
        together.wait()


def measure(names, processes):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        tasks, together, turn = manager.Queue(), manager.Barrier(processes), manager.Lock()
        for task in [(name, *shape) for name in names for shape in SUITES[name].shapes] + [None] * processes:
            tasks.put(task)
        futures = [pool.submit(work, tasks, together, turn) for _ in range(processes)]
        return sorted((row for future in futures for row in future.result()), key=lambda row: row["task"])


def report(name, rows):
    """Prints a Markdown table of milliseconds, and returns the results that are too far from float64."""
    suite, results = SUITES[name], [row["results"] for row in rows]
    contenders = [c for c in suite.contenders if any(c in result for result in results)]

    def line(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    def over_cases(summary, value, form):
        return (format(summary([value(r, c) for r in results if c in r]), form) for c in contenders)

    print(f"\n{name}\n")
    line("cell, units, rows, steps", *contenders)
    line(*["---"] * (1 + len(contenders)))
    for row, result in zip(rows, results, strict=True):
        times = (f"{result[c][0]:.2f}" if c in result else "" for c in contenders)
        line(", ".join(map(str, row["task"][1:])), *times)
    ratio = lambda result, contender: result[contender][0] / result["fused"][0]  # noqa: E731
    line("time over fused, geometric mean", *over_cases(statistics.geometric_mean, ratio, ".2f"))
    line("time over fused, least", *over_cases(min, ratio, ".2f"))
    line("largest error", *over_cases(np.max, lambda result, contender: result[contender][1], ".1e"))
    return [
        (*row["task"], contender, error)
        for row in rows
        for contender, (_, error) in row["results"].items()
        if not error < TOLERANCES[suite.bits]
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=", ".join(SUITES))
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 16))
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    wrong = []
    for _, (*names,) in itertools.groupby(
        arguments.suites, lambda name: SUITES[name].ragged
    ):  # to fit in memory
        rows = measure(names, arguments.processes)
        for name in names:
            wrong += report(name, [row for row in rows if row["task"][0] == name])
    if wrong:
        raise SystemExit(f"Too far from float64: {wrong}")


if __name__ == "__main__":
    main()
