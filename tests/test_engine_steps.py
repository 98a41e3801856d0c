"""What a step may hold and still reach the kernel: calls, control flow, types, look-ups and solves."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from support import assert_close, kernels_and_loops, noise

import seqjax
from seqjax.engine import route
from seqjax.engine.backends.cpu import host
from seqjax.engine.backends.cpu.runtime import compiler

pytestmark = pytest.mark.usefixtures("on_cpu")
LENGTHS = np.array([6, 0, 3])


def assert_fused_and_right(step, weights, carry, xs, tolerance=2e-5, **options):
    """`step(weights, carry, x)` takes two kernels, and gives the values and gradients of `lax.scan`."""

    def run(implementation, *args):
        def loss(weights, carry, xs):
            row_step = functools.partial(step, weights)
            outputs = seqjax.scan(
                row_step, carry, xs, lengths=LENGTHS, implementation=implementation, **options
            )
            floating = [a for a in jax.tree.leaves(outputs) if jnp.issubdtype(a.dtype, jnp.inexact)]
            return sum(jnp.sin(a.real + 2 * a.imag).sum() for a in floating), outputs

        results = jax.tree.leaves(jax.grad(loss, (0, 1, 2), has_aux=True, allow_int=True)(*args))
        results = [
            jax.random.key_data(a) if jnp.issubdtype(a.dtype, jax.dtypes.prng_key) else a for a in results
        ]
        return [a for a in results if a.dtype != jax.dtypes.float0]

    fused = jax.jit(functools.partial(run, None)).lower(weights, carry, xs).compile()
    assert fused.as_text().count('custom_call_target="seqjax_') == 2
    assert_close(
        fused(weights, carry, xs), jax.jit(functools.partial(run, "scan"))(weights, carry, xs), tolerance
    )


def padded_with_nan(*shape):
    real = np.arange(6) < LENGTHS[:, None]
    return np.where(real.reshape(3, 6, *[1] * len(shape)), noise(3, 6, *shape), np.nan).astype(np.float32)


@jax.custom_vjp
def clip_gradient(a):
    return a


clip_gradient.defvjp(lambda a: (a, None), lambda _, g: (jnp.clip(g, -1, 1),))


@jax.custom_gradient
def rounded(a):
    return jnp.round(4 * a) / 4, lambda g: g


UPDATES = {
    "custom_vjp": lambda w, h, x: clip_gradient(3 * h @ w) / 3 + x,
    "custom_gradient of the weights": lambda w, h, x: h @ rounded(w) + x,
    "inner scan": lambda w, h, x: lax.scan(lambda s, a: (0.5 * s + a,) * 2, x[0], h @ w, reverse=True)[1],
    "cond with NaN in the branch not taken": lambda w, h, x: lax.cond(
        x[0] > 0, lambda: jnp.sqrt(x[0] + (h @ w) ** 2 * x[0]) * w[0], lambda: jnp.log(-x[0] * (1 + h**2)) @ w
    ),
    "sin, cos, erf and exact GELU": lambda w, h, x: (
        jax.nn.gelu(jnp.sin(h @ w) + jnp.cos(x), False) + lax.erf(h)
    ),
    "a convolution of the input": lambda w, h, x: h @ w + jnp.convolve(jnp.log(x * x), w[0], "same"),
    "a row beyond the table": lambda w, h, x: h + w[jnp.argmax(x + h, keepdims=True) + 2][0],
    "top_k and cumprod": lambda w, h, x: lax.top_k(h @ w + x, 4)[0] * jnp.cumprod(h),
    "determinant and inverse": lambda w, h, x: (
        jnp.linalg.inv(jnp.outer(h, x) / 9 + 2 * jnp.eye(4)[::-1]) @ w[0]
        + jnp.linalg.slogdet(jnp.diag(2 + h) + w / 9)[1]
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_updates(name):
    def step(w, h, x):
        h = jnp.tanh(UPDATES[name](w, h, x))
        return h, h

    assert_fused_and_right(step, noise(4, 4) / 2, np.tanh(noise(3, 4)), padded_with_nan(4))


def test_anything_may_be_done_to_the_output():
    def step(w, h, x):
        h = jnp.tanh(h @ w + x)
        halved = lax.while_loop(lambda a: a > 0.1, lambda a: a / 2, lax.stop_gradient(h[0]))
        return h, (lax.lgamma(2 + h) @ w + x, jnp.fft.rfft(h), h.argmax(), halved, h.astype(jnp.float16))

    assert_fused_and_right(step, noise(4, 4) / 2, noise(3, 4), padded_with_nan(4), tolerance=1e-3)


@pytest.mark.parametrize("reverse", [False, True])
def test_embeddings_counters_and_keys_in_the_inputs_and_the_carry(reverse):
    def step(table, state, now):
        (h, count, key), (token, own_key, done) = state, now
        key, fresh = jax.random.split(key)
        h = h * (1 - done) + table[token] / (1 + count) + jax.random.normal(fresh, (4,))
        h = jnp.tanh(h) * jax.random.bernoulli(own_key, 0.8, (4,))
        return (h, count + 1, key), h

    carry = noise(3, 4), np.zeros(3, np.int32), jax.random.split(jax.random.key(0), 3)
    tokens = np.arange(18, dtype=np.int32).reshape(3, 6) * 7 % 50
    xs = tokens, jax.random.split(jax.random.key(1), (3, 6)), (tokens % 3 == 0).astype(np.int32)
    assert_fused_and_right(step, noise(50, 4), carry, xs, reverse=reverse)


def test_complex_weights_inputs_and_states():
    def step(w, h, x):
        h = (h @ w + x * jnp.exp(1j * h.real)) / (2 + jnp.abs(h) + 1j * x.imag)
        return h, (h.conj() ** 2, jnp.abs(h))

    def draw(*shape):
        return noise(*shape) + 1j * noise(*shape, seed=1)

    assert_fused_and_right(step, draw(4, 4) / 3, draw(3, 4), draw(3, 6, 4))


def test_a_float64_filter():
    def step(w, state, y):
        m, P = state
        gain = jnp.linalg.solve(P + jnp.eye(3), P)
        m = w @ (m + gain @ (y - jnp.sin(m)))
        return (m, w @ (P - gain @ P) @ w.T + jnp.diag(jnp.exp(m))), jnp.log(jnp.diag(jnp.linalg.cholesky(P)))

    with jax.enable_x64():
        carry = np.zeros((3, 3)), np.tile(np.eye(3), (3, 1, 1))
        assert_fused_and_right(step, np.float64(noise(3, 3)) / 3, carry, np.float64(noise(3, 6, 3)), 1e-12)


def test_a_clipped_gradient_of_a_weight_is_clipped_at_each_step():
    def total(w):
        return seqjax.scan(lambda h, x: (h + clip_gradient(w) * x, None), 0.0, jnp.ones(5))[0]

    assert jax.grad(total)(1.0) == 5


def test_a_rule_is_not_run_on_what_an_equal_step_reads_later():
    class Cell:
        def __init__(self, slope):
            self.slope = slope

        def __call__(self, h, x):
            scaled = jax.custom_vjp(lambda a: a)
            scaled.defvjp(lambda a: (a, None), lambda _, g: (g * self.slope,))
            return scaled(h + x), None

    first = Cell(3.0)
    seqjax.scan(first, 0.0, jnp.ones(1))
    first.slope = 7.0
    assert jax.grad(lambda xs: seqjax.scan(Cell(3.0), 0.0, xs)[0])(jnp.ones(1)).tolist() == [3]


def test_python_floats_as_bounds_of_a_rule_keep_its_types_under_x64():
    clip = jax.custom_vjp(lambda low, high, a: a)
    clip.defvjp(lambda *args: (args[2], args[:2]), lambda bounds, g: (None, None, jnp.clip(g, *bounds)))

    def gradient(scan):
        step = lambda w, h, x: (jnp.tanh(clip(-0.75, 0.75, h) @ w + x), None)  # noqa: E731
        return jax.grad(lambda w: 3 * scan(functools.partial(step, w), noise(4), noise(5, 4))[0].sum())(
            noise(4, 4)
        )

    with jax.enable_x64():
        assert_close(gradient(functools.partial(seqjax.scan, batch_ndim=0)), gradient(lax.scan))


def test_a_clock_in_the_carry_gets_no_tangent():
    def tangent(scan):
        def final(w):
            step = lambda state, x: ((jnp.tanh(w * state[0] + x * jnp.sqrt(state[1])), state[1] + 1), None)  # noqa: E731
            return scan(step, (0.5, 0.0), noise(5))[0][0]

        return jax.jvp(final, [0.3], [1.0])[1]

    assert_close(tangent(seqjax.scan), tangent(lax.scan))


def test_a_tiny_step_may_return_its_context(divisions):
    context = noise(64)
    _, ys = seqjax.scan(
        lambda h, x, c: (h / 2 + x, c), noise(64), noise(64, 20), context=context, batch_ndim=1
    )
    assert divisions[0].tile_rows == host.host_target().lanes
    np.testing.assert_array_equal(ys, np.tile(context[:, None], 20))


def test_a_function_applied_at_an_index():
    step = lambda h, x: ((h + x).at[1].apply(jnp.tanh),) * 2  # noqa: E731
    assert_close(seqjax.scan(step, noise(4), noise(5, 4)), lax.scan(step, noise(4), noise(5, 4)))


def test_a_rule_that_changes_is_seen():
    def gradient(limit):
        bounded = jax.custom_gradient(lambda a: (a, lambda g: jnp.minimum(g, limit)))
        return jax.grad(lambda h: 9 * seqjax.scan(lambda h, x: (bounded(h + x), None), h, jnp.ones(2))[0])(
            0.0
        )

    assert [gradient(3.0), gradient(4.0)] == [3, 4]


@pytest.mark.parametrize(
    "wrap", [lambda step: step, jax.jit, jax.checkpoint], ids=["plain", "jit", "checkpoint"]
)
def test_new_weights_and_python_scalars_compile_nothing(wrap, compilations):
    xs = jnp.ones((3, 2))

    def run(w, rate):
        return seqjax.scan(wrap(lambda h, x: (rate * h + w * x, None)), jnp.zeros(2), xs)[0]

    weights = [jnp.full(2, value) for value in (3.0, 5.0)]
    run(weights[0], 0.9)
    compiled = len(compilations), len(compiler._registered)
    got = run(weights[1], 0.3)
    assert (len(compilations), len(compiler._registered)) == compiled
    assert_close(got, np.full(2, 5 * (1 + 0.3 + 0.09)))


def test_clear_caches_frees_the_traced_steps(monkeypatch):
    steps, loops_of = [], route.loops_of
    monkeypatch.setattr(
        route,
        "loops_of",
        lambda staged, *a, **k: steps.append(weakref.ref(staged.parts.loop)) or loops_of(staged, *a, **k),
    )
    jax.grad(lambda h: seqjax.scan(lambda h, x: (jnp.cos(h) * x, None), h, jnp.ones(7))[0])(1.0)
    jax.clear_caches()
    gc.collect()
    assert steps and not any(step() for step in steps)


def in_kernel(function, *args):
    step = lambda carry, x: (carry, function(*x))  # noqa: E731
    run = lambda args: seqjax.scan(step, (), args, batch_ndim=0, implementation="fused")[1][0]  # noqa: E731
    args = [a[None] for a in args]
    assert len(kernels_and_loops(run, args)[0]) == 1
    return np.asarray(run(args))


def test_powers_are_those_of_c():
    values = [-np.inf, -30, -2, -1, -0.5, -0.0, 0, 0.3, 0.5, 1, 1.001, 3, 20, 30, 5000, np.inf, np.nan]
    x, y = (a.ravel() for a in np.meshgrid(*np.float32([values, values])))
    with np.errstate(all="ignore"):
        expected = np.float32(np.float64(x) ** np.float64(y))
    np.testing.assert_allclose(in_kernel(jnp.power, x, y), expected, rtol=6e-7, atol=2e-38)


FUNCTIONS = {jnp.sin: np.sin, jnp.cos: np.cos, lax.erf: scipy.special.erf, lax.erfc: scipy.special.erfc}
FUNCTIONS |= {jnp.exp: np.exp, jnp.expm1: np.expm1, jnp.log: np.log, jnp.log1p: np.log1p, jnp.tanh: np.tanh}
FUNCTIONS |= {jax.nn.sigmoid: scipy.special.expit, jnp.arctan: np.arctan}


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 6e-7), (np.float64, 2e-15)])
def test_the_accuracy_of_functions(dtype, error):
    largest = np.finfo(dtype).max
    sizes = np.concatenate(
        [np.geomspace(1e-30, largest / 2, 2000), np.linspace(0, 20, 4000), [np.inf, np.nan]]
    )
    xs = np.concatenate([sizes, -sizes]).astype(dtype)
    with jax.enable_x64(), np.errstate(all="ignore"):
        got = in_kernel(lambda x: jnp.stack([function(x) for function in FUNCTIONS]), xs)
        for row, (function, exact) in zip(got, FUNCTIONS.items(), strict=True):
            expected = exact(np.float64(xs)).astype(dtype)
            slack = 50 if function is lax.erfc and dtype is np.float64 else 1  # SciPy's own error
            np.testing.assert_allclose(
                row, expected, slack * error, 2 * np.finfo(dtype).tiny, err_msg=str(function)
            )


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32])
def test_integer_arithmetic_in_the_odd_cases(dtype):
    def mixed(a, b, x):
        results = [
            a + b,
            a * b,
            a - b,
            lax.div(a, b),
            lax.rem(a, b),
            a // b,
            a % b,
            jnp.maximum(a, b),
            a ^ ~b,
        ]
        shifts = [a << b, a >> b] if a.itemsize == 4 else []
        return jnp.stack([*results, *shifts, jnp.where(a < b, a, x.astype(dtype))])

    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.min + 1, -7, -1, 0, 1, 3, 31, 32, limits.max]).astype(dtype)
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    x = np.resize(np.float32([np.nan, -1e20, -2.7, 2.7, 300, 3e9, np.inf]), a.shape)
    np.testing.assert_array_equal(in_kernel(mixed, a, b, x), jax.jit(mixed)(a, b, x))


def test_a_refusal_names_the_line_and_a_way_out():
    def first(h, x):
        return lax.while_loop(lambda h: h > 1, lambda h: h / 2, h + x), h  # one

    def second(h, x):
        return lax.while_loop(lambda h: h > 1, lambda h: h / 2, h + x), h  # two

    for step, mark in ((first, "# one"), (second, "# two")):
        text = seqjax.explain(step, 0.0, jnp.ones(3))
        assert text.startswith("scan: the recurrence holds `while`")
        assert f"test_engine_steps.py:{step.__code__.co_firstlineno + 1}" in text
        assert mark in text and "fori_loop" in text


def test_explain_says_when_only_the_gradient_is_not_fused():
    odd = jax.custom_gradient(lambda a: (jnp.tanh(a), lambda g: g * lax.lgamma(3 + a)))
    first, second = seqjax.explain(lambda h, x: (odd(h + x), h), 0.0, jnp.ones(3)).splitlines()
    assert first.startswith("fused") and second.startswith("gradient: xla: the kernel has no `lgamma`")


def test_the_default_leaves_large_products_of_states_to_lax_scan():
    def choice(size):
        carry, xs = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1, size, size), (1, 9, size)])
        return seqjax.explain(lambda h, x: (jnp.tanh(h @ h + x), h[0]), carry, xs).split(":")[0]

    assert [choice(16), choice(1024)] == ["fused", "scan"]
