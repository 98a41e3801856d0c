"""The CPU kernel in a process that lives long: many threads, many calls and many lengths."""

import concurrent.futures
import os
import pathlib
import platform
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, noise

import seqjax
from seqjax.engine.backends.cpu import settings

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="measures memory through glibc")


@pytest.mark.parametrize("shared", ["rows", "columns"])
def test_threads_compile_and_call_at_once(shared, monkeypatch, divisions):
    """Each has its own data, and pairs race to compile the same new kernel while the others run theirs."""
    monkeypatch.setenv("PJRT_NPROC", "3")
    monkeypatch.setattr(settings, "CYCLES_FOR_A_THREAD", 1)
    if shared == "columns":
        monkeypatch.setattr(settings, "CACHED_WEIGHTS", 1)
        monkeypatch.setattr(settings, "WEIGHTS_FOR_A_MEMBER", 1)
    start = threading.Barrier(8)

    def work(thread):
        width = 140 + thread // 2 + 4 * (shared == "columns")
        w, xs = noise(width, width, seed=thread) / 20, noise(3, 6, width, seed=thread)
        expected = [np.zeros((3, width))]
        for t in range(6):
            expected.append(np.tanh(expected[-1] @ w + xs[:, t]))

        def step(h, x):
            return (jnp.tanh(h @ w + x),) * 2

        run = jax.jit(lambda xs: seqjax.scan(step, xs[:, 0] * 0, xs, implementation="fused")[1])
        start.wait()
        with jax.default_device(jax.devices("cpu")[thread]):
            first, *rest = (np.asarray(run(xs)) for _ in range(50))
        assert_close(first, np.stack(expected[1:], 1))
        assert (np.stack(rest) == first).all()

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert len(divisions) == 8
    assert all((each.members if shared == "columns" else each.parts) == 3 for each in divisions)


def test_a_mask_that_is_refilled_during_a_call_crashes_nothing():
    """JAX does not copy an aligned NumPy array, and returns before the kernel has read it."""
    program = """if True:
        import jax, numpy as np, seqjax
        memory = np.zeros(64 * 4000 + 64, bool)
        mask = memory[-memory.ctypes.data % 64 :][: 64 * 4000].reshape(64, 4000)
        xs, step = jax.numpy.ones((64, 4000, 8)), lambda h, x: (jax.numpy.tanh(h + x),) * 2
        run = jax.jit(lambda xs, mask: seqjax.scan(step, xs[:, 0], xs, mask=mask, implementation="fused"))
        for _ in range(40):
            mask[:] = True
            results = run(xs, mask)
            while not results[1].is_ready():
                mask[:] = ~mask[0, 0]
    """
    assert (
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": "cpu"}).returncode
        == 0
    )


def growth(run):
    command = [sys.executable, pathlib.Path(__file__).with_name("memory_runs.py"), run]
    environment = os.environ | {"PJRT_NPROC": "2", "JAX_PLATFORMS": "cpu"}
    return [*map(int, subprocess.check_output(command, env=environment).split())]


@needs_glibc
def test_memory_is_flat_over_100_000_calls():
    (grown,) = growth("calls")
    assert grown < 1_000_000  # the smallest block that `malloc` could leak in each call would make 3.2 MB


@needs_glibc
def test_new_lengths_take_no_more_memory_than_under_lax_scan():
    kernel, lax_scan = growth("lengths")
    assert kernel <= lax_scan


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize(("rows", "steps", "units"), [(384, 16, 768), (128, 20, 256), (96, 100, 64)])
def test_on_many_cores_a_gradient_takes_less_memory_than_lax_scan(rows, steps, units, monkeypatch):
    cell = jax.eval_shape(lambda: seqjax.GRUCell.init(jax.random.key(0), units, units))
    xs = jax.ShapeDtypeStruct((rows, steps, units), jnp.float32)

    def temporary_bytes(implementation):
        gradient = jax.grad(
            lambda *args: seqjax.scan(args[0], None, args[1], implementation=implementation)[1].sum()
        )
        return jax.jit(gradient).lower(cell, xs).compile().memory_analysis().temp_size_in_bytes

    reference = temporary_bytes("scan")
    monkeypatch.setenv("PJRT_NPROC", "96")
    assert temporary_bytes("fused") < reference
