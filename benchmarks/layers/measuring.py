"""Measures each case in a process of its own."""

import concurrent.futures

from benchmarks.layers import recurrences, whole
from benchmarks.layers.peers import PEERS
from benchmarks.steps import ways
from benchmarks.steps.measuring import _in_a_new_process

CASES = dict.fromkeys(PEERS, whole.measure) | dict.fromkeys(recurrences.RULES, recurrences.measure)
PATIENCE = 300  # seconds


def _rows(case, chunks):
    if case.startswith("RWKV"):
        ways.start_xla_with_spare_threads()
    return CASES[case](case, chunks)


def measured(case):
    """XLA can crash in jax-linear-attention's chunks of 32, so a case that fails is tried without them."""
    try:
        return {"rows": _in_a_new_process(_rows, case, (16, 32, 64), patience=PATIENCE), "crashed": False}
    except (concurrent.futures.BrokenExecutor, TimeoutError):
        return {"rows": _in_a_new_process(_rows, case, (16, 64), patience=PATIENCE), "crashed": True}
