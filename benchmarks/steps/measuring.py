"""Runs a suite's cases in other processes, which start with the XLA_FLAGS of this one."""

import concurrent.futures
import importlib
import multiprocessing

from benchmarks.steps import filters, matrix_states, scans, ways

MODULES = {"steps": scans, "matrix_states": matrix_states, "filters": filters}


def rows(suite, earlier):
    """`earlier` has rows by case, as `ways.race` takes them."""
    tasks = 1 if suite == "steps" else None  # so that no step's first call finds another's kernel
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=tasks) as worker:
        if suite == "losses":
            return worker.submit(_losses).result()
        worker.submit(ways.check_whole_loops).result()
        return [
            worker.submit(_row, suite, case, earlier.get(case)).result() for case in MODULES[suite].cases()
        ]


def _losses():
    return importlib.import_module("benchmarks.losses").measure()


def _row(suite, case, earlier):
    module = MODULES[suite]
    always = ["lax.scan"] if suite == "steps" else []  # for its first call
    return ways.race(case, module.prepare(*module.cases()[case]), earlier, always)
