"""Checks and times every variant on a GPU, beside cuDNN and Flax: `python -m benchmarks.gpu [SUITE ...]`.

Compiling takes far longer than timing, so several processes compile at once. Then they time one at a time,
while the others sleep. Every job's outputs and input gradients are first compared with cuDNN's in float64.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import pathlib
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import cases, timing

STEPS, UNITS, ROWS = 100, (64, 128, 256, 512), (8, 32, 128)
TOLERANCES = {32: 2e-3, 16: 3e-2}  # of the error's norm, relative to the result's


class Suite(NamedTuple):
    """32 bits are each library's default, TF32 products. With 16, cuDNN gets the faster of its two types."""

    ragged: bool  # and bidirectional
    training: bool
    bits: int
    contenders: tuple[str, ...]


SUITES = {
    "ragged-training": Suite(True, True, 32, ("fused", "xla", "cuDNN", "Flax", "jax.experimental.rnn")),
    "ragged-training-16": Suite(True, True, 16, ("fused", "cuDNN", "Flax")),
    "dense-training": Suite(False, True, 32, ("fused", "cuDNN", "Flax", "jax.experimental.rnn")),
    "dense-training-16": Suite(False, True, 16, ("fused", "cuDNN")),
    "dense-forward": Suite(False, False, 32, ("fused", "cuDNN", "jax.experimental.rnn")),
    "dense-forward-16": Suite(False, False, 16, ("fused", "cuDNN")),
}


def case_of(suite, cell, units, rows):
    """Ragged lengths are uniform from a fifth of the steps to all of them."""
    lengths = np.append(STEPS, np.random.default_rng(0).integers(STEPS // 5, STEPS + 1, rows - 1))
    return cases.Case(
        cell, rows, STEPS, units, units, bidirectional=suite.ragged, lengths=lengths if suite.ragged else None
    )


def ways_to_run(contender, suite, problem):
    import jax
    import torch

    from benchmarks.contenders import flax_rnn, jax_cudnn, ours, pytorch

    precision = "BF16_BF16_F32" if suite.bits == 16 else None
    if contender == "cuDNN":
        types = [torch.float16, torch.bfloat16] if suite.bits == 16 else [torch.float32]
        return [job for dtype in types for job in pytorch.jobs(problem, suite.training, dtype).values()]
    if contender == "Flax":  # `LSTMCell` takes about 1.4 times as long as `OptimizedLSTMCell` on a GPU
        within = jax.default_matmul_precision(precision)
        jobs = [job for name, job in flax_rnn.jobs(problem, suite.training).items() if name != "LSTMCell"]
        return [job._replace(run=within(job.run), results=within(job.results)) for job in jobs]
    if contender == "jax.experimental.rnn":
        return list(jax_cudnn.jobs(problem, suite.training).values())
    return [ours.job(problem, suite.training, implementation=contender, precision=precision)]


def prepared(name, *shape):
    """The jobs of one case, compiled, and the error of each."""
    import torch

    from benchmarks.contenders import pytorch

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
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        tasks, together, turn = manager.Queue(), manager.Barrier(processes), manager.Lock()
        for task in [*itertools.product(names, cases.STANDARD, UNITS, ROWS), *[None] * processes]:
            tasks.put(task)
        futures = [pool.submit(work, tasks, together, turn) for _ in range(processes)]
        return sorted((row for future in futures for row in future.result()), key=lambda row: row["task"])


def report(name, rows):
    """Prints a Markdown table of milliseconds, and returns the results that are too far from float64."""
    suite, results = SUITES[name], [row["results"] for row in rows]

    def line(*cells):
        print("|", " | ".join(map(str, cells)), "|")

    def over_cases(summary, value, form):
        return (format(summary([value(r, c) for r in results if c in r]), form) for c in suite.contenders)

    print(f"\n{name}\n")
    line("cell, units, rows", *suite.contenders)
    line(*["---"] * (1 + len(suite.contenders)))
    for row, result in zip(rows, results, strict=True):
        times = (f"{result[c][0]:.2f}" if c in result else "" for c in suite.contenders)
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
    parser.add_argument("--processes", type=int, default=min(max(os.cpu_count() - 1, 1), 15))
    parser.add_argument("--json", type=pathlib.Path, help="where to save every figure")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no such suite: {', '.join(unknown)}")
    rows = measure(arguments.suites, arguments.processes)
    if arguments.json:
        arguments.json.write_text(json.dumps(rows))
    wrong = [
        fault
        for name in arguments.suites
        for fault in report(name, [r for r in rows if r["task"][0] == name])
    ]
    if wrong:
        raise SystemExit(f"Too far from float64: {wrong}")


if __name__ == "__main__":
    main()
