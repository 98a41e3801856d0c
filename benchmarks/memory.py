"""The memory and time of an LSTM's gradient over long sequences: `python -m benchmarks.memory`, on Linux."""

import concurrent.futures
import multiprocessing
import re
from pathlib import Path

import jax
import jax.numpy as jnp

import seqjax
from benchmarks.timing import seconds_of

ROWS, INPUTS, HIDDEN = 8, 16, 64
LENGTHS = 1_000, 10_000, 100_000
LOSSES = {"final state": lambda carry, ys: carry.h.sum(), "all outputs": lambda carry, ys: jnp.sin(ys).sum()}


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(loss, steps, remat):
    """XLA's temporary bytes, how far the first call raises resident memory, and a later call's seconds."""
    cell = seqjax.LSTMCell.init(jax.random.key(0), INPUTS, HIDDEN)
    xs = jax.random.normal(jax.random.key(1), (ROWS, steps, INPUTS)).block_until_ready()
    gradient = jax.grad(lambda cell, xs: LOSSES[loss](*seqjax.scan(cell, None, xs, remat=remat)))
    compiled = jax.jit(gradient).lower(cell, xs).compile()

    def run():
        return jax.block_until_ready(compiled(cell, xs))

    Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak so far
    before = resident_bytes("VmRSS")
    run()
    rise = resident_bytes("VmHWM") - before
    return compiled.memory_analysis().temp_size_in_bytes, rise, min(seconds_of(run) for _ in range(2))


def main():
    print("| loss on | steps | `remat` | temporary MB | resident MB | ms |\n|---|---|---|---|---|---|")
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh_process:
        for loss, steps in [*(("final state", n) for n in LENGTHS), ("all outputs", LENGTHS[-1])]:
            for remat in (False, True):
                temporary, rise, seconds = fresh_process.submit(measure, loss, steps, remat).result()
                figures = f"{temporary / 1e6:.1f} | {rise / 1e6:.1f} | {1e3 * seconds:.0f}"
                print(f"| {loss} | {steps:,} | {remat} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
