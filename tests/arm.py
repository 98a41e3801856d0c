"""The core of the CPU kernel, few enough cases for an emulated processor. `.ci/run arm` runs it.

    python tests/arm.py expect FOLDER       # on the host: saves what `lax.scan` gives
    python tests/arm.py check FOLDER        # emulated: compares the kernels with that

Several processes may check at once: each takes the cases that no other has begun.
"""

import functools
import platform
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from support import assert_close, make_cell, noise

import seqjax
from benchmarks.literature import STEPS

LENGTHS = np.array([29, 0, 14, 1, 22], np.int32)
ROWS, TIME = len(LENGTHS), int(LENGTHS.max())
FUNCTIONS = jnp.tanh, jax.nn.sigmoid, jax.nn.softplus, jnp.exp, jnp.log, jnp.sqrt, jax.lax.rsqrt, jnp.floor


def with_gradient(function):
    def loss(*args):
        outputs = function(*args)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(outputs)), outputs

    return jax.grad(loss, (0, 1), has_aux=True)


def bidirectional_lstm(implementation):
    def run(cells, xs):
        return seqjax.bidirectional(*cells, None, xs, lengths=LENGTHS, implementation=implementation)

    return with_gradient(run), [make_cell("lstm", 7, 19, seed) for seed in (0, 1)], noise(ROWS, TIME, 7)


def wide_gru_with_resets(implementation):
    """One row with large weights, whose columns the threads share."""

    def run(cell, xs):
        return seqjax.scan(cell, None, xs, resets=xs[..., 0] > 1, implementation=implementation)

    return run, make_cell("gru", 5, 300), noise(1, TIME, 5)


def from_the_literature(name, implementation, **sizes):
    def run(step, xs, carry, context):
        return seqjax.scan(step, carry, xs, context=context, lengths=LENGTHS, implementation=implementation)

    step, carry, xs, context = STEPS[name](ROWS, TIME, **sizes)
    return with_gradient(run), step, xs, carry, context


def viterbi(implementation):
    """Integers, `argmax` and a look-up."""

    def run(pairs, scores):
        def step(best, now):
            arrivals = best[:, None] + pairs
            return arrivals.max(0) + now, (arrivals.argmax(0), now[best.argmax()])

        return seqjax.scan(step, scores[:, 0], scores, lengths=LENGTHS, implementation=implementation)

    return run, noise(6, 6), noise(ROWS, TIME, 6)


def elementary_functions(implementation):
    """Relative to each value, and with NaN and infinities, which NEON's maximum treats unlike x86's."""

    def run(xs):
        return seqjax.scan(lambda c, x: (c, [f(x) for f in FUNCTIONS]), (), xs, implementation=implementation)

    sizes = np.concatenate([np.geomspace(1e-20, 80, 500), [0, np.inf, np.nan]])
    return run, np.stack([sizes, -sizes]).astype(np.float32)[None]


CASES = {  # the slowest first
    "matrix state": functools.partial(from_the_literature, "gated_deltanet", H=2, K=32),
    "bidirectional LSTM": bidirectional_lstm,
    "heads": functools.partial(from_the_literature, "rglru", D=40, H=4),
    "channels": functools.partial(from_the_literature, "mamba", D=22, N=16),
    "tiny state": functools.partial(from_the_literature, "hmm_log", K=3),
    "wide GRU": wide_gru_with_resets,
    "Viterbi": viterbi,
    "functions": elementary_functions,
}


def results_of(name, implementation):
    function, *args = CASES[name](implementation)
    compiled = jax.jit(function).lower(*args).compile({"xla_backend_optimization_level": 0})
    assert ('custom_call_target="seqjax_' in compiled.as_text()) == (implementation == "fused")
    return jax.tree.leaves(jax.device_get(compiled(*args)))


def expect(folder):
    for name in CASES:
        np.savez(folder / f"{name}.npz", *results_of(name, "scan"))


def check(folder):
    for name in CASES:
        try:
            (folder / name).mkdir()
        except FileExistsError:
            continue
        began, found = time.perf_counter(), results_of(name, "fused")
        expected = list(np.load(folder / f"{name}.npz").values())
        if name == "functions":
            np.testing.assert_allclose(found, expected, rtol=2e-6, atol=1e-37)
        else:
            assert_close(found, expected, 1e-4)
        print(f"{name}: right on {platform.machine()}, in {time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    {"expect": expect, "check": check}[sys.argv[1]](Path(sys.argv[2]))
