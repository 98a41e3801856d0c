"""Runs a suite's cases in other processes, which start with the XLA_FLAGS of this one."""

import concurrent.futures
import importlib
import multiprocessing

from benchmarks.steps import filters, matrix_states, scans, ways

MODULES = {"steps": scans, "matrix_states": matrix_states, "filters": filters}


def rows(suite, earlier):
    """`earlier` has rows by case, as `ways.race` takes them."""
    if suite == "losses":
        return _in_a_new_process(_losses)
    _in_a_new_process(ways.check_whole_loops)

    def row(case):
        """Each in a new process, so that no first call finds another's kernel, and a crash costs one case."""
        try:
            return _in_a_new_process(_row, suite, case, earlier.get(case))
        except concurrent.futures.BrokenExecutor:
            if suite != "matrix_states":
                raise
            return _in_a_new_process(_row, suite, case, earlier.get(case), True) | {"short_chunks": True}

    return [row(case) for case in MODULES[suite].cases()]


def _in_a_new_process(function, *args):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        return worker.submit(function, *args).result()


def _losses():
    return importlib.import_module("benchmarks.losses").measure()


def _row(suite, case, earlier, short_chunks=False):
    """XLA can crash on jax-linear-attention's longer chunks, even with no kernel of seqjax's loaded."""
    if short_chunks:
        matrix_states.CHUNKS = matrix_states.CHUNKS[:1]
    module = MODULES[suite]
    always = ["lax.scan"] if suite == "steps" else []  # for its first call
    return ways.race(case, module.prepare(*module.cases()[case]), earlier, always)
