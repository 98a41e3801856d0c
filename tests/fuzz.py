"""Fuzzes the CPU kernel: `python tests/fuzz.py FIRST_SEED STOP_SEED [--workers N]`.

Each seed is a random step, shape, instruction set, form of the kernel and division among threads. Its outputs
and gradients are computed twice, with guard pages before and then after every buffer, and compared with the
`lax.scan` implementation run in NumPy's float64. A third run, whose operands another thread keeps filling
with noise, must only not crash. Seeds run in subprocesses, and each prints one verdict:

    ok          it ran wholly on kernels, and matched
    declined    the kernel does not serve the step or its derivative, or XLA cannot compile the rest
    unstable    it differed, but so does the rounded oracle, or `lax.scan` in float32: a tie, a kink or chaos
    FAILED      a mismatch, an exception, a crash or a hang
"""

import argparse
import collections
import concurrent.futures
import functools
import gc
import os
import random
import signal
import subprocess
import sys
import traceback
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import numpy_jaxpr
import random_steps
from guard_pages import Guards
from support import assert_close

from seqjax.engine.backends import xla
from seqjax.engine.backends.cpu import forms, host, program, settings
from seqjax.engine.loop import derivatives, fission

CHOICES = random_steps.Choices(
    rows=[*range(1, 14), *range(1, 14), 23, 37, 47, 48, 49, 64, 97, 131],
    steps=[1, 1, 2, 2, 3, 3, 4, 5, 5, 6, 7, 9, 11, 23],
    widths=[*range(1, 101), *[1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 32, 48, 64] * 8],
    unary=[
        *random_steps.UNARY,
        lambda a: jnp.roll(a, 2),
        lambda a: jnp.pad(a, (3, 1))[: len(a)],
        lambda a: a - a.min(),
        lambda a: jnp.sqrt(1 + jnp.square(a)),
        lambda a: jnp.expm1(jnp.minimum(a, 1)),
        lambda a: (1 + abs(a)) ** -1.5,
        lambda a: jnp.where((a > 2).any(), -a, a),
    ],
    share_of_arrays=0.7,
)
# Each group has the measured constants, and others that take even small cases down the paths of large ones.
OVERRIDES = [
    [
        {},
        {(settings, "CYCLES_FOR_A_THREAD"): 1},
        {(settings, name): 1 for name in ("CYCLES_FOR_A_THREAD", "CACHED_WEIGHTS", "WEIGHTS_FOR_A_MEMBER")},
    ],
    [{}, {(settings, "SECOND_CACHE_BYTES"): 1, (settings, "FEWEST_REPLAYED_STEPS"): 2}],
    [{}, {(settings, "ROWS_FOR_A_PART"): 1, (settings, "STEPS_FOR_A_PART"): 1}],
    [{}, {(program, "SMALLEST_MATRIX"): 1}],
    [{}, {(forms, "SMALLEST_PART"): 1, (forms, "LARGEST_PART"): 1, (forms, "MOST_REPEATED_WORK"): 99}],
    [{}, *({(forms, "is_quicker_in_lanes"): lambda *_, it=it: it} for it in (False, False, True))],
    [{}, {(derivatives, "repays_replay"): lambda *_: True}],
    [
        {},
        {},
        {(fission, "LARGE_STATE"): 1, (fission, "MANY_WEIGHTS"): 0, (fission, "repays_splitting"): bool},
    ],
]
DEFAULTS = {place: getattr(*place) for group in OVERRIDES for override in group for place in override}
# For a precision of products: the tolerance, and the significant bits at which the oracle must be stable.
PRECISIONS = {None: (2e-4, range(18, 25)), "BF16_BF16_F32": (3e-2, range(8, 12))}
QUICK_XLA = {"xla_backend_optimization_level": 0}  # for the code around the kernels only
if jax.__version_info__ < (0, 11):
    QUICK_XLA["xla_cpu_use_fusion_emitters"] = False
SEEDS_FOR_A_PROCESS = 250  # compiled code is never freed
CPU_SECONDS_FOR_A_SEED = 60


def verdict(seed, guards):
    rng = random.Random(f"settings {seed}")
    os.environ["SEQJAX_ISA"] = rng.choice(list(host.available_targets()))
    os.environ["PJRT_NPROC"] = str(rng.choice([1, 2, 3, 4, 7]))
    for (module, name), value in functools.reduce(dict.__or__, map(rng.choice, OVERRIDES), DEFAULTS).items():
        setattr(module, name, value)
    precision = "BF16_BF16_F32" if rng.random() < 0.1 else None
    wanted = rng.choice([(0, 1, 2, 3)] * 4 + [(0,), (1,), (2,), (0, 3)])
    also_plain = rng.random() < 0.1  # without residuals to save, the forward kernel is another
    loss, args = random_steps.random_case(seed, CHOICES)

    def run(implementation, *args):
        fun = functools.partial(loss, implementation)
        results = (
            jax.grad(fun, wanted, has_aux=True, allow_int=True)(*args),
            fun(*args)[1] if also_plain else (),
        )
        return [a for a in jax.tree.leaves(results) if a.dtype != jax.dtypes.float0]

    with jax.default_matmul_precision(precision):
        oracle = jax.make_jaxpr(run, static_argnums=0)("scan", *args)
        try:
            with mock.patch.object(xla, "run", wraps=xla.run) as portable:
                fused = jax.jit(functools.partial(run, "fused")).lower(*args).compile(QUICK_XLA)
        except (ValueError, jax.errors.JaxRuntimeError) as error:  # XLA lacks some bfloat16 vector products
            if not any(cause in str(error) for cause in ("cannot run this step", "Algorithm not supported")):
                raise
            return "declined"
    if portable.called:
        return "declined"

    results = []
    for guards.side in ("before", "after"):
        calls = guards.calls
        results.append(jax.block_until_ready(fused(*args)))
        assert guards.calls > calls
    np.testing.assert_equal(*jax.device_get(results))
    guards.side, guards.scribbles = rng.choice(["before", "after"]), True
    jax.block_until_ready(fused(*args))
    guards.scribbles = False
    try:
        return _compare(results[0], oracle, jax.tree.leaves(args), *PRECISIONS[precision])
    except AssertionError:  # a tie may arise in XLA's float32 alone, and then `lax.scan` has it too
        assert_close(results[0], jax.jit(functools.partial(run, "scan"))(*args), PRECISIONS[None][0])
        return "unstable"


@np.errstate(all="ignore")
def _compare(got, oracle, args, tolerance, stable_bits):
    expected = numpy_jaxpr.evaluate(oracle, args)
    # Where terms cancel exactly, a relative tolerance would allow no rounding at all. They are about 1.
    got = [a if b.any() else np.where(abs(a) < 5e-7, 0, a) for a, b in zip(got, expected, strict=True)]
    try:
        assert_close(got, expected, tolerance)
    except AssertionError:
        try:
            for bits in stable_bits:
                assert_close(numpy_jaxpr.evaluate(oracle, args, bits), expected, tolerance)
        except AssertionError:
            return "unstable"
        raise
    return "ok"


def run_here(seeds):
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.freeze()
    gc.set_threshold(100_000)
    jax.devices()  # XLA sizes its pool now, before a seed chooses how many of the threads to use
    guards = Guards()
    for seed in seeds:
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_A_SEED)
        try:
            outcome = verdict(seed, guards)
        except Exception as error:
            traceback.print_exc(limit=-4, chain=False)
            outcome = f"FAILED with {type(error).__name__}"
        print(outcome, flush=True)


def run_in_subprocesses(seeds, worker=(__file__,)):
    """Prints and returns each seed's verdict. After a crash, a new process goes on from the next seed."""
    verdicts = []
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": "7", "OPENBLAS_NUM_THREADS": "1"}

    def report(outcome):
        sys.stdout.write(f"seed {seeds[len(verdicts)]} {outcome}\n")
        sys.stdout.flush()
        verdicts.append(outcome)

    while rest := seeds[len(verdicts) :]:
        command = [sys.executable, *worker, str(rest.start), str(rest.stop), "--here"]
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                report(line.strip())
        if len(verdicts) < len(seeds):
            code = process.returncode
            report(f"FAILED with {signal.Signals(-code).name if code < 0 else f'exit status {code}'}")
    return verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--here", action="store_true", help="run in this process, as a worker does")
    options = parser.parse_args()
    seeds = range(options.first, options.stop)
    if options.here:
        return run_here(seeds)
    batches = [seeds[i : i + SEEDS_FOR_A_PROCESS] for i in range(0, len(seeds), SEEDS_FOR_A_PROCESS)]
    with concurrent.futures.ThreadPoolExecutor(options.workers) as pool:
        counts = collections.Counter(v for batch in pool.map(run_in_subprocesses, batches) for v in batch)
    print(f"{dict(counts)} in {os.times().children_user + os.times().children_system:.0f} CPU-seconds")
    sys.exit(any(outcome.startswith("FAILED") for outcome in counts))


if __name__ == "__main__":
    main()
