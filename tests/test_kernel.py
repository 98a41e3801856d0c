"""The CPU kernel: that it runs, its accuracy, its targets, its threads and its contract with XLA."""

import concurrent.futures
import dataclasses
import functools
import shutil
import subprocess

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import CELLS, assert_close, kernels_and_loops, make_cell, noise

import seqjax
from seqjax.engine.backends.cpu import host, program
from seqjax.engine.backends.cpu.codegen import kernel
from seqjax.engine.backends.cpu.runtime import compiler, launch
from seqjax.engine.loop.finalize import finalize

pytestmark = pytest.mark.usefixtures("on_cpu")


@jax.tree_util.register_pytree_node_class
class LayerNormLSTM:
    """A cell that the library has never seen."""

    def __init__(self, weights):
        self.weights = weights

    def tree_flatten(self):
        return [self.weights], None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)

    def initial_carry(self, x):
        return jnp.zeros(5), jnp.zeros(5)

    def __call__(self, state, x):
        (w, gain), (c, h) = self.weights, state
        z = jnp.concatenate([x, h]) @ w
        i, f, g, o = ((z - z.mean()) / jnp.sqrt(z.var() + 1e-5) * gain).reshape(4, 5)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h


BUILDERS = {name: functools.partial(make_cell, name, 3, 5) for name in CELLS}
BUILDERS["checkpointed"] = lambda: seqjax.Checkpointed(make_cell("lstm", 3, 5))
BUILDERS["own"] = lambda: LayerNormLSTM((noise(8, 20), noise(20)))
for flax_cell in (nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell, nnx.SimpleCell):
    BUILDERS[f"nnx.{flax_cell.__name__}"] = lambda build=flax_cell: build(3, 5, rngs=nnx.Rngs(0))


def gradient(implementation=None, **options):
    def loss(cell, xs):
        return jnp.sin(
            seqjax.bidirectional(cell, cell, None, xs, implementation=implementation, **options)[1]
        ).sum()

    return jax.jit(jax.value_and_grad(loss, (0, 1)))


@pytest.mark.parametrize("name", BUILDERS)
def test_a_gradient_is_two_kernels_and_no_loop(name):
    args = BUILDERS[name](), noise(4, 6, 3)
    options = {"lengths": [6, 2, 0, 5], "resets": noise(4, 6) > 0, "start": 0}
    kernels, loops = kernels_and_loops(gradient(**options), *args)
    assert (len(kernels), loops) == (2, 0)
    assert_close(gradient(**options)(*args), gradient("scan", **options)(*args), 1e-4)


@pytest.mark.parametrize(("name", "saved", "carry"), [("lstm", 6, 2), ("gru", 5, 1)])
def test_how_much_a_gradient_saves(name, saved, carry):
    def floats_a_unit_and_step(cell):
        _, pull_back = jax.vjp(lambda cell: seqjax.scan(cell, None, xs)[1], cell)
        return (
            sum(a.size for a in jax.tree.leaves(pull_back) if a.shape[:2] == (3, 7) and a.shape[-1] == 5)
            / 105
        )

    cell, xs = make_cell(name, 2, 5), noise(3, 7, 2)
    assert [*map(floats_a_unit_and_step, [cell, seqjax.Checkpointed(cell)])] == [saved, carry]


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize(("rows", "steps"), [(1, 3), (3, 40), (9, 12)])
def test_wide_layers_with_few_rows_or_steps(rows, steps, threads, monkeypatch, divisions):
    """Threads then share the columns of each product, and short calls read the weights unpacked."""
    monkeypatch.setenv("PJRT_NPROC", str(threads))
    jax.clear_caches()
    args = make_cell("lstm", 50, 290), noise(rows, steps, 50)

    def loss(implementation, cell, xs):
        return jnp.sin(seqjax.scan(cell, None, xs, implementation=implementation)[1]).sum()

    run = jax.jit(jax.value_and_grad(loss, (1, 2)), static_argnums=0)
    assert_close(run("fused", *args), run("scan", *args))
    assert len(divisions) == 2
    assert all((division.members > 1) == (threads >= 2 * division.parts) for division in divisions)
    assert rows >= 8 or all(division.members > 1 for division in divisions)
    assert all(division.in_place == (steps == 3) for division in divisions)


def test_the_default_leaves_a_step_or_two_with_large_weights_to_lax_scan():
    cell = make_cell("gru", 600, 600)
    assert [seqjax.explain(cell, None, noise(steps, 600)).split(":")[0] for steps in (1, 9)] == [
        "scan",
        "fused",
    ]


def test_new_batch_sizes_and_lengths_reuse_the_kernels():
    cell = make_cell("lstm", 3, 32)
    first, second = (kernels_and_loops(gradient(), cell, noise(*shape, 3)) for shape in [(1, 2), (37, 300)])
    assert first == second


@pytest.mark.parametrize("isa", host.available_targets())
@pytest.mark.parametrize(
    ("rows", "steps", "inputs", "hidden"), [(1, 700, 1, 1), (131, 9, 36, 46), (7, 20, 70, 161)]
)
def test_awkward_shapes_on_each_instruction_set(isa, rows, steps, inputs, hidden, monkeypatch):
    monkeypatch.setenv("SEQJAX_ISA", isa)
    jax.clear_caches()
    args, mask = (make_cell("gru", inputs, hidden), noise(rows, steps, inputs)), noise(rows, steps) < 1
    assert_close(gradient("fused", mask=mask)(*args), gradient("scan", mask=mask)(*args), 5e-5)


@pytest.mark.parametrize(
    ("target", "multiply_add", "foreign"),
    [(host.AVX512, "%zmm", "fmla"), (host.AVX2, "%ymm", "%zmm"), (host.NEON, "fmla", "%ymm")],
    ids=["avx512", "avx2", "neon"],
)
def test_code_generation_for_every_target(target, multiply_add, foreign):
    cell = make_cell("lstm", 20, 36)
    jaxpr = jax.make_jaxpr(jax.grad(lambda cell: seqjax.scan(cell, None, noise(2, 3, 20))[1].sum()))(cell)
    inner = [eqn for sub in jax.extend.core.subjaxprs(jaxpr.jaxpr) for eqn in sub.eqns]
    loops = [eqn.params["loop"] for eqn in inner if eqn.primitive.name == "seqjax_loop"]
    assert len(loops) == 2
    for loop in loops:
        lowered = program.lower(
            finalize(loop.step).step, None, program.Layout(target.lanes, target.accumulators, False)
        )
        text, (_, _, *routines) = kernel.emit(lowered, loop.residuals, target)
        for module in [text, *routines]:
            assembly = compiler.assembly(module, target)
            assert multiply_add in assembly and foreign not in assembly


def test_a_host_without_vector_instructions_runs_lax_scan(monkeypatch):
    monkeypatch.setattr(host, "available_targets", dict)
    cell, xs = make_cell("tanh", 2, 11), noise(2, 3, 2)
    assert seqjax.explain(cell, None, xs).startswith("scan: the CPU kernel needs")
    assert kernels_and_loops(lambda xs: seqjax.scan(cell, None, xs), xs) == ([], 1)


FUNCTIONS = {
    jnp.tanh: np.tanh,
    jax.nn.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    jax.nn.softplus: lambda x: np.logaddexp(x, 0),
    jax.nn.relu: lambda x: np.maximum(x, 0),
    jax.lax.rsqrt: lambda x: 1 / np.sqrt(x),
} | {
    getattr(jnp, name): getattr(np, name)
    for name in ["exp", "expm1", "log", "log1p", "sqrt", "sign", "floor"]
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_accuracy_saturation_infinities_and_nan(function):
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 2000), np.linspace(0, 110, 4000), [np.inf, np.nan]])
    xs = np.concatenate([sizes, -sizes]).astype(np.float32)
    _, got = seqjax.scan(lambda c, x: (c, function(x)), (), xs[None], implementation="fused")
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[function](xs.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got[0], expected, rtol=6e-7, atol=2e-38)
    if function in (jnp.tanh, jax.nn.sigmoid):
        assert (got[0][abs(xs) > 105] == expected[abs(xs) > 105]).all()


def test_bfloat16_arithmetic_rounds_at_each_operation():
    a, b = (jnp.asarray(noise(1, 500, seed=seed), jnp.bfloat16) for seed in (0, 1))
    _, got = seqjax.scan(lambda c, x: (c, x[0] * x[1] + x[0]), (), (a, b), implementation="fused")
    assert (np.asarray(got) == np.asarray(a) * np.asarray(b) + np.asarray(a)).all()


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_any_number_of_parts_and_callers_gives_one_result(threads, monkeypatch):
    monkeypatch.setenv("PJRT_NPROC", str(threads))
    jax.clear_caches()
    args, lengths = (make_cell("lstm", 32, 48), noise(21, 30, 32)), np.arange(21) + 9
    fused = gradient("fused", lengths=lengths).lower(*args).compile()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *rest = pool.map(lambda _: jax.block_until_ready(fused(*args)), range(12))
    assert_close(first, gradient("scan", lengths=lengths)(*args))
    assert_close(rest, [first] * len(rest), 0)


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, None),
        ({"cpu.max": "max 100000"}, None),
        ({"cpu.max": "250000 100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
    ],
)
def test_a_containers_quota_bounds_the_threads(files, cores, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "CONTROL_GROUP", tmp_path)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(96), raising=False)
    for name in ("PJRT_NPROC", "NPROC"):
        monkeypatch.delenv(name, raising=False)
    assert host.thread_count() == (cores or 96)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_offsets_match_the_header_of_xla():
    lines = ["#include <cstddef>", '#include "xla/ffi/api/c_api.h"']
    for path, offset in launch.OFFSETS.items():
        struct, field = path.split(".", 1)
        lines.append(f"static_assert(offsetof(XLA_FFI_{struct}, {field}) == {offset});")
    lines.append(
        "static_assert(XLA_FFI_API_MAJOR == {major} && XLA_FFI_API_MINOR >= {minor});".format(
            **launch.API_VERSION
        )
    )
    command = ["c++", "-std=c++17", "-fsyntax-only", "-I", jax.ffi.include_dir(), "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(("inputs", "hidden"), [(2, 8), (33, 46), (128, 80)])
def test_bfloat16_products_are_a_choice(inputs, hidden):
    cell, xs, lengths = make_cell("lstm", inputs, hidden), noise(5, 9, inputs), [9, 4, 0, 7, 1]
    expected = gradient("scan", lengths=lengths)(cell, xs)
    got = gradient("fused", lengths=lengths)(dataclasses.replace(cell, precision="BF16_BF16_F32"), xs)
    assert_close(got, expected, 2e-2)
    is_exact = np.allclose(got[1][1], expected[1][1], atol=1e-5)
    assert is_exact != host.host_target().bfloat16


@pytest.mark.parametrize(
    "idiom",
    [
        lambda x: x**2.0 + x**3.0 + abs(x) ** 1.5,
        lambda x: x * jnp.where(x > 0, 1, 0),
        lambda x: x * (1 - (x > 0)),
        lambda x: jnp.clip(x, -0.5, 0.5),
        lambda x: jnp.exp(jax.lax.pad(x, 0.5, [(0, 0, 0)] * (x.ndim - 1) + [(3, -2, 0)])),
    ],
)
def test_common_idioms_stay_on_the_kernel(idiom):
    xs = jnp.asarray(noise(3, 20)).at[0, 0].set(0)
    fused = jax.value_and_grad(lambda xs: seqjax.scan(lambda c, x: (c, idiom(x)), (), xs)[1].sum())
    assert kernels_and_loops(fused, xs)[1] == 0
    assert_close(fused(xs), jax.value_and_grad(lambda xs: idiom(xs).sum())(xs))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: jnp.dot(x > 0, x > 0),
        lambda x: (x * 10).astype(jnp.int32),
        lambda x: (x > 0).astype(jnp.uint8) - 2,
        lambda x: (x > 0) + 2**24 - 2**24,
        lambda x: x.astype(jnp.float16),
    ],
)
def test_arithmetic_that_float32_cannot_stand_in_for(step):
    xs = jnp.asarray(noise(3, 20))
    _, ys = seqjax.scan(lambda c, x: (c, step(x).astype(jnp.float32)), (), xs)
    assert_close(ys, jax.vmap(step)(xs), 0)


def test_the_gradient_of_a_maximum_finds_its_argument():
    """It compares a recomputed value with the maximum, so the kernel must round both copies alike."""

    def loss(xs, implementation):
        step = lambda h, x: (jnp.tanh(h / (1 + (h + x) ** 2).max() + x), h)  # noqa: E731
        return jnp.sin(seqjax.scan(step, xs[:, 0], xs, implementation=implementation)[1]).sum()

    xs = noise(300, 6, 7)
    with jax.enable_x64(), jax.disable_jit():
        expected = jax.grad(loss)(xs.astype(np.float64), "scan")
    assert_close(jax.grad(loss)(xs, "fused"), expected, 1e-4)
