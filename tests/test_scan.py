"""What `scan` promises about axes, the step, types and the choice of implementation."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from support import add, assert_close, make_cell, noise

import seqjax


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("batch", [(), (3,), (2, 3), (0,)])
def test_any_number_of_batch_axes(batch, time_major, implementation):
    xs, mask, ids = noise(*batch, 5, 2), noise(*batch, 5) > -0.5, np.zeros((*batch, 5), int)
    totals = np.cumsum(xs * mask[..., None], -2)
    order = (lambda a: np.moveaxis(a, len(batch), 0)) if time_major else (lambda a: a)
    options = {"mask": order(mask), "segment_ids": order(ids), "time_major": time_major}
    got = seqjax.scan(add, jnp.zeros((*batch, 2)), order(xs), implementation=implementation, **options)
    assert_close(got, (totals[..., -1, :], order(totals * mask[..., None])))


def test_batch_axes_follow_from_the_first_thing_that_tells():
    def seen(step_attributes=None, **options):
        class Probe:
            def __call__(self, carry, x):
                shapes.append(x.shape)
                return carry, x

        shapes = []
        seqjax.scan(type("Probe", (Probe,), step_attributes or {})(), (), jnp.ones((2, 3, 4, 5)), **options)
        return shapes[0]

    assert seen() == (5,)
    assert seen({"num_feature_axes": 2}) == (4, 5)
    assert seen({"num_feature_axes": 2}, lengths=np.ones((2, 3), int)) == (5,)
    assert seen(mask=np.ones(2, bool)) == (3, 4, 5)
    assert seen(segment_ids=np.ones((2, 3), int)) == (4, 5)
    assert seen(batch_ndim=3) == ()


def test_pytrees_and_context(implementation):
    xs, gain, w = {"a": noise(3, 4, 2), "on": noise(3, 4) > 0}, noise(3, 2), noise(2, 2)

    def run(w, gain):
        def step(carry, x, gain):
            h = carry["h"] + jnp.where(x["on"], (x["a"] * gain) @ w, 0)
            return {"h": h}, (h.sum(), None, x["on"])

        return seqjax.scan(step, {"h": jnp.zeros((3, 2))}, xs, context=gain, implementation=implementation)

    def direct(w, gain):
        h = jnp.cumsum((xs["a"] * gain[:, None]) @ w * xs["on"][..., None], 1)
        return {"h": h[:, -1]}, (h.sum(-1), None, xs["on"])

    assert_close(run(w, gain), direct(w, gain))
    assert run(w, gain)[1][2].dtype == bool
    assert_close(
        *(jax.grad(lambda *a, f=f: jnp.sin(f(*a)[1][0]).sum(), (0, 1))(w, gain) for f in (run, direct))
    )


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_floating_carries_are_at_least_float32(dtype, implementation):
    step = lambda h, x: add(h, x.astype(h.dtype))  # noqa: E731
    carry, _ = seqjax.scan(
        step, jnp.zeros(1, dtype), jnp.ones((3000, 1), dtype), implementation=implementation
    )
    assert (carry.dtype, carry.item()) == (jnp.float32, 3000)


@pytest.mark.parametrize("implementation", ["scan", "xla", None])
def test_other_carries_keep_their_type(implementation):
    def run(w):
        def step(carry, x):
            count, seen, h = carry
            return (count + 1, seen | (x > 1), h + w * count * x), count

        start = jnp.int8(0), jnp.array(False), 0
        carry, ys = seqjax.scan(
            step, start, jnp.array([1.0, 2, 3, 9]), lengths=3, implementation=implementation
        )
        return carry[2], (carry, ys)

    gradient, (carry, ys) = jax.grad(run, has_aux=True)(1.0)
    assert [leaf.dtype.name for leaf in carry] == ["int8", "bool", "float32"]
    assert ([leaf.item() for leaf in carry], ys.tolist(), gradient) == ([3, True, 8], [0, 1, 2, 0], 8)


@pytest.mark.parametrize("implementation", ["scan", "xla", None])
def test_steps_that_no_kernel_serves(implementation):
    """An embedding in the step, a matrix for a state, control flow, and ids out of range in the padding."""
    table, ids = jnp.asarray(noise(5, 3)), np.array([[1, 4, 99], [2, 99, 99]])

    def step(table, s, i):
        e = jnp.take(table, i, axis=0)
        s = jax.lax.cond(i > 1, jnp.sin, jnp.cos, s) + jnp.outer(e, e)
        return s, s @ e

    def scanned(table):
        f = lambda s, i: step(table, s, i)  # noqa: E731
        return seqjax.scan(f, jnp.zeros((2, 3, 3)), ids, lengths=[2, 1], implementation=implementation)[
            1
        ].sum()

    def looped(table):
        s, first = step(table, jnp.zeros((3, 3)), 1)
        return (first + step(table, s, 4)[1] + step(table, jnp.zeros((3, 3)), 2)[1]).sum()

    assert_close(jax.value_and_grad(scanned)(table), jax.value_and_grad(looped)(table))


@pytest.mark.parametrize("implementation", ["scan", "xla", None])
def test_keys_may_come_with_the_inputs(implementation):
    keys = jax.random.split(jax.random.key(0), (2, 3))
    step = lambda h, key: add(h, jax.random.normal(key))  # noqa: E731
    _, ys = seqjax.scan(step, jnp.zeros(2), keys, lengths=[3, 2], implementation=implementation)
    assert_close(ys, jnp.cumsum(jax.vmap(jax.vmap(jax.random.normal))(keys), 1).at[1, 2].set(0))


def test_flax_cells_run_unchanged(implementation):
    cell, xs = nnx.LSTMCell(3, 4, rngs=nnx.Rngs(0)), jnp.asarray(noise(5, 2, 3))
    expected = jax.lax.scan(lambda carry, x: cell(carry, x), (jnp.zeros((2, 4)),) * 2, xs)
    assert_close(seqjax.scan(cell, None, xs, time_major=True, implementation=implementation), expected)


def test_a_function_never_runs_with_stale_values(implementation):
    def step(h, x):
        return add(h, state["scale"] * x * state["array"])

    results = []
    for scale, value in [(1.0, 1.0), (2.0, 1.0), (2.0, 5.0)]:
        state = {"scale": scale, "array": jnp.array(value)}
        results.append(seqjax.scan(step, 0.0, jnp.ones(3), implementation=implementation)[0].item())
    assert results == [3, 6, 30]


def test_functions_that_differ_only_in_a_custom_derivative(implementation):
    def gradient(slope):
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvps(lambda tangent, *_: slope * tangent)
        step = lambda h, x: add(h, identity(x))  # noqa: E731
        return jax.grad(lambda xs: seqjax.scan(step, 0.0, xs, implementation=implementation)[0])(jnp.ones(2))

    assert [gradient(2.0).tolist(), gradient(3.0).tolist()] == [[2, 2], [3, 3]]


@pytest.mark.usefixtures("on_cpu")
def test_explain_and_the_default_choice(monkeypatch):
    cell, xs = make_cell("gru", 2, 3), jnp.ones((4, 5, 2))
    mixes = lambda h, x: (jnp.convolve(h, x, "same"), h)  # noqa: E731
    assert seqjax.explain(cell, None, xs).startswith("fused")
    assert seqjax.explain(mixes, jnp.ones((4, 2)), xs).startswith(
        "scan: the kernel has no `conv_general_dilated`"
    )
    monkeypatch.setenv("SEQJAX_IMPLEMENTATION", "xla")
    assert seqjax.explain(cell, None, xs).startswith("xla")
    assert seqjax.explain(cell, None, xs, implementation="scan").startswith("scan")


def test_the_reference_never_enters_the_engine(implementation):
    cell = make_cell("gru", 2, 3)
    jaxpr = jax.make_jaxpr(lambda xs: seqjax.scan(cell, None, xs, implementation=implementation))(noise(4, 2))
    assert ("seqjax_loop" in str(jaxpr)) == (implementation != "scan")


def test_the_core_loads_neither_flax_nor_llvm():
    program = (
        "import sys, seqjax; seqjax.scan, seqjax.LSTMCell; print({'flax', 'llvmlite'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_bound_linen_cells_run_unchanged(implementation):
    cell, xs, start = linen.GRUCell(4), jnp.asarray(noise(5, 3)), jnp.zeros(4)
    variables = cell.init(jax.random.key(0), start, xs[0])
    expected = jax.lax.scan(functools.partial(cell.apply, variables), start, xs)
    assert_close(seqjax.scan(cell.bind(variables), None, xs, implementation=implementation), expected)
