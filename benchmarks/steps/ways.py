"""One way to run a case, and a race between several."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.steps import MODES, OURS, contender
from seqjax.engine.backends.cpu.host import thread_count

REREAD_FLAGS = "--xla_flags_reset=true"  # XLA then reads XLA_FLAGS at each compilation, and not just once
LOOP_BYTES = "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold="
XLA_DEFAULT_BYTES, ANY_BYTES = 1024, 10**9
SPARE_THREADS = 8
FAR_BEHIND = 2  # times the fastest peer's time
LONG_REST = 0.25  # seconds: OpenBLAS's threads spin for so long after a solve, and would slow the next way


class Way(NamedTuple):
    run: Callable  # returns when the work is done
    results: list  # NumPy arrays, batch-major
    first_call: float | None = None  # seconds to trace, compile and run
    memory: int | None = None  # XLA's temporary bytes
    kernels: int = 0  # calls of seqjax's kernels in the compiled program


@contextlib.contextmanager
def whole_loops():
    """Lets XLA compile a loop of any size as one function. `compiler_options` cannot carry this option."""
    flags = os.environ["XLA_FLAGS"]
    os.environ["XLA_FLAGS"] = f"{flags} {LOOP_BYTES}{ANY_BYTES}"
    try:
        yield
    finally:  # XLA would remember the option if it were merely left out
        os.environ["XLA_FLAGS"] = f"{flags} {LOOP_BYTES}{XLA_DEFAULT_BYTES}"


def start_xla_with_spare_threads():
    """For jax-linear-attention's RWKV-7, whose triangular solves hang if they take all XLA's threads."""
    threads = thread_count()
    os.environ["PJRT_NPROC"] = str(max(threads, SPARE_THREADS))
    jax.devices()
    os.environ["PJRT_NPROC"] = str(threads)  # for seqjax's kernel and the other peers


def check_whole_loops():
    """Raises unless `whole_loops` takes effect and then ends, as the peers would be timed amiss."""

    def is_whole():
        loop = jax.jit(lambda xs: jax.lax.scan(lambda h, x: (jnp.tanh(h + x), h), xs[0], xs))
        return "xla_cpu_small_call" in loop.lower(np.ones((8, 512), np.float32)).compile().as_text()

    with whole_loops():
        inside = is_whole()
    if not inside or is_whole():
        raise RuntimeError(f"This XLA does not switch {LOOP_BYTES} within a process.")


def jax_way(function, args, whole=False, arrange=lambda results: results):
    """Compiles `function` for `args`. `arrange` brings its results to the layout that all ways share."""
    args = jax.block_until_ready(jax.device_put(args))
    start = time.perf_counter()
    with whole_loops() if whole else contextlib.nullcontext():
        compiled = jax.jit(lambda *args: function(*args)).lower(*args).compile()  # new to JAX's caches

    def run():
        return jax.block_until_ready(compiled(*args))

    results = run()
    first_call = time.perf_counter() - start
    return Way(
        run,
        jax.tree.leaves(arrange(jax.tree.map(np.asarray, results))),
        first_call,
        compiled.memory_analysis().temp_size_in_bytes,
        compiled.as_text().count('custom_call_target="seqjax_'),
    )


def race(case, builders_of, earlier=None, always=()):
    """A suite's row. `builders_of(training)` maps the name of each way to a function that builds it.

    Given `earlier`, this case's row on another instruction set, only the two fastest peers' ways there are
    built again, unless far behind, and those in `always`.
    """
    row = {"case": case, "details": {}}
    for mode in MODES:
        builders = builders_of(mode == "training")
        dropped = _also_rans(earlier[mode]) - set(always) if earlier else ()
        ways = {name: build() for name, build in builders.items() if name not in dropped}
        row[mode] = seconds_of_each(ways) if len(ways) > 1 else {}
        row["details"][mode] = {
            name: {
                "first_call": way.first_call,
                "memory": way.memory,
                "kernels": way.kernels,
                "error": relative_error(way.results, ways[OURS].results),
            }
            for name, way in ways.items()
        }
        print(case, mode, {name: round(s * 1e3, 3) for name, s in row[mode].items()}, flush=True)
    return row


def _far_behind(seconds):
    peers = {name: s for name, s in seconds.items() if name != OURS}
    return {name for name, s in peers.items() if s > FAR_BEHIND * min(peers.values())}


def _also_rans(seconds):
    peers = sorted(seconds.keys() - {OURS}, key=seconds.get)
    return _far_behind(seconds) | set(peers[2:])


def seconds_of_each(ways):
    """One short turn for every way, then three rounds for ours and the peers that come near the fastest."""
    is_all_xla = {contender(name) for name in ways} == {OURS, "lax.scan"}
    rest = 0.005 if is_all_xla else LONG_REST
    trial = timing.in_turns({name: way.run for name, way in ways.items()}, rounds=1, turn=0.01, rest=rest)
    finalists = {name: way.run for name, way in ways.items() if name not in _far_behind(trial)}
    return trial | timing.in_turns(finalists, rounds=3, turn=0.04, rest=rest)


def relative_error(results, expected):
    """The largest relative error of any array, or NaN."""
    errors = [
        np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-30)
        for got, want in zip(results, expected, strict=True)
    ]
    return float(np.max(errors))
