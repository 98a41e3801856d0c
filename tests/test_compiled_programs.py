"""Programs with kernels, in another process and under Ctrl-C."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from support import assert_close, make_cell, noise

import seqjax

pytestmark = pytest.mark.usefixtures("on_cpu")
XS = noise(3, 9, 2)


def outputs(implementation):
    cell = make_cell("tanh", 2, 16)
    return jax.jit(lambda xs: seqjax.scan(cell, None, xs, implementation=implementation)[1])


def test_an_executable_with_a_kernel_is_refused_when_saved():
    compiled = outputs("fused").lower(XS).compile()
    with pytest.raises(ValueError, match=r"cannot hold seqjax's CPU kernels.*SEQJAX_IMPLEMENTATION=xla"):
        serialize_executable.serialize(compiled)


def test_one_without_runs_in_a_process_that_lacks_seqjax(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQJAX_IMPLEMENTATION", "xla")
    compiled = outputs(None).lower(XS).compile()
    (tmp_path / "program").write_bytes(pickle.dumps((serialize_executable.serialize(compiled), XS)))
    program = """
import jax, numpy, pickle
from jax.experimental.serialize_executable import deserialize_and_load
saved, xs = pickle.load(open("program", "rb"))
numpy.save("ys", deserialize_and_load(*saved, "cpu", jax.devices("cpu")[:1])(xs))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "ys.npy"), compiled(XS), 0)


def test_xla_counts_enough_work_in_a_long_kernel_to_run_it_off_the_calling_thread():
    """Only then does Python see a signal before the kernel ends."""

    @jax.jit
    def last_state(h, w, xs):
        return seqjax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), h, xs, implementation="fused")[0]

    h, w, xs = noise(16, 128), noise(128, 128) / 30, noise(16, 8000, 1)
    long = last_state.lower(h, w, xs).compile()
    assert long.cost_analysis()["flops"] > 1000
    assert_close(long(h, w, xs), last_state(h, w, xs[:, -50:]))  # it forgets what came earlier
