"""Prints by how many bytes this process grows: `python memory_runs.py calls`, or `lengths`."""

import ctypes
import gc
import mmap
import pathlib
import sys

import jax
import numpy as np
from support import kernels_and_loops, make_cell, noise

import seqjax
from seqjax.engine.backends.cpu import settings

CELL = make_cell("tanh", 3, 5)


def resident():
    """Free memory is returned first, or a leak could hide in it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def growth(fun, warm_up, measured):
    sizes = []
    for arguments in (warm_up, measured):
        for argument in arguments:
            jax.block_until_ready(fun(argument))
        sizes.append(resident())
    return sizes[1] - sizes[0]


def with_kernel(cell, xs):
    return seqjax.scan(cell, None, xs, implementation="fused")[1].sum()


def with_lax_scan(cell, xs):
    return jax.vmap(lambda row: jax.lax.scan(cell, cell.initial_carry(row[0]), row)[1])(xs).sum()


def calls():
    settings.CYCLES_FOR_A_THREAD = 1  # so that even this kernel starts a helper, which shares its job
    run, xs = jax.jit(with_kernel), jax.device_put(noise(2, 2, 3))
    assert len(kernels_and_loops(run, CELL, xs)[0]) == 1
    print(growth(lambda _: run(CELL, xs), range(2000), range(100_000)))


def lengths():
    for loss in (with_kernel, with_lax_scan):
        run = jax.jit(jax.grad(loss))
        print(
            growth(lambda n, run=run: run(CELL, np.ones((4, n, 3), np.float32)), range(20, 23), range(23, 31))
        )


if __name__ == "__main__":
    {"calls": calls, "lengths": lengths}[sys.argv[1]]()
