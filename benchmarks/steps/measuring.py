"""Runs a suite's cases in other processes, which start with the XLA_FLAGS of this one."""

import concurrent.futures
import importlib
import multiprocessing

from benchmarks.steps import filters, matrix_states, scans, ways

MODULES = {"steps": scans, "matrix_states": matrix_states, "filters": filters}
PATIENCE = 120  # seconds for one case


def rows(suite, earlier):
    """`earlier` has rows by case, as `ways.race` takes them."""
    if suite == "losses":
        return _in_a_new_process(_losses, patience=None)
    _in_a_new_process(ways.check_whole_loops)

    def row(case):
        """Each in a new process, so that no first call finds another's kernel, and a crash costs one case."""
        first = tuple(earlier.get(case, {}).get("chunks", matrix_states.CHUNKS))
        for chunks in first, tuple(size for size in first if size != 32), first[:1], ():
            try:
                found = _in_a_new_process(
                    _row,
                    suite,
                    case,
                    earlier.get(case),
                    chunks,
                    case=case if suite == "matrix_states" else "",
                )
            except (concurrent.futures.BrokenExecutor, TimeoutError):
                if suite != "matrix_states" or not chunks:
                    raise
            else:
                return found if chunks == matrix_states.CHUNKS else found | {"chunks": chunks}

    return [row(case) for case in MODULES[suite].cases()]


def _in_a_new_process(function, *args, patience=PATIENCE, case=""):
    first = ways.start_xla_with_spare_threads if case.lower().startswith("rwkv") else None
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), first) as worker:
        try:
            return worker.submit(function, *args).result(patience)
        except TimeoutError:
            for process in multiprocessing.active_children():
                process.kill()
            raise


def _losses():
    return importlib.import_module("benchmarks.losses").measure()


def _row(suite, case, earlier, chunks):
    """XLA can crash or hang in jax-linear-attention's code, so a case is tried again with fewer `chunks`."""
    matrix_states.CHUNKS = chunks
    module = MODULES[suite]
    always = ["lax.scan"] if suite == "steps" else []  # for its first call
    return ways.race(case, module.prepare(*module.cases()[case]), earlier, always)
