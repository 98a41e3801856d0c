"""Measures each case in a process of its own."""

import concurrent.futures

from benchmarks.layers import recurrences, whole
from benchmarks.layers.peers import PEERS
from benchmarks.steps.measuring import _in_a_new_process

CASES = dict.fromkeys(PEERS, whole.measure) | dict.fromkeys(recurrences.RULES, recurrences.measure)


def measured(case):
    """XLA can crash in jax-linear-attention's chunks of 32, so a case that fails is tried without them."""
    try:
        return {"rows": _in_a_new_process(CASES[case], case, (16, 32, 64), case=case), "crashed": False}
    except (concurrent.futures.BrokenExecutor, TimeoutError):
        return {"rows": _in_a_new_process(CASES[case], case, (16, 64), case=case), "crashed": True}
