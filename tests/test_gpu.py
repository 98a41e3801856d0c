"""The GPU kernel on a real Hopper GPU. Elsewhere these tests are skipped."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_steps
from flax import nnx
from support import CELLS, assert_close, make_cell, noise

import seqjax
from seqjax.engine.backends.pallas import gpu
from seqjax.engine.backends.pallas.gpu import call

pytestmark = pytest.mark.skipif(
    call.device().compute_capability != "9.0" or jax.__version_info__ < call.OLDEST_JAX,
    reason="needs a Hopper GPU and jax 0.11.2",
)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """The kernels that a test has built. With none it fails, as the portable loop gives the same results."""
    from seqjax.engine.backends.pallas.gpu import kernel  # which older versions of jax cannot import

    built, build = [], kernel.call

    def recorded(plan, *args, **options):
        built.append(plan)
        return build(plan, *args, **options)

    monkeypatch.setattr(kernel, "call", recorded)
    jax.clear_caches()
    yield built
    assert built, "no GPU kernel ran"


def gradient(implementation, cells, xs, kernels=2, **options):
    """A compiled function for the outputs and all gradients of a bidirectional layer."""

    def loss(cells, xs):
        outputs = seqjax.bidirectional(*cells, None, xs, implementation=implementation, **options)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(outputs)), outputs

    lowered = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(cells, xs)
    assert lowered.as_text().count("custom_call @mosaic_gpu") == kernels * (implementation == "fused")
    return lowered.compile({"xla_gpu_autotune_level": 0})  # which would take most of the time


def ragged(rows, steps):
    """Every kind of padding at once, and inputs that hold NaN there."""
    lengths, mask = (steps - np.arange(rows)) % (steps + 1), noise(rows, steps, seed=1) < 1.2
    real = mask & (np.arange(steps) < lengths[:, None])
    options = {
        "lengths": lengths,
        "mask": mask,
        "segment_ids": np.cumsum(noise(rows, steps, seed=2) > 1.5, 1),
    }
    return np.where(real[..., None], noise(rows, steps, 7), np.nan), options


def pair(name, units, precision=None):
    if name not in CELLS:
        return [getattr(nnx, name)(7, units, rngs=nnx.Rngs(seed)) for seed in (0, 1)]
    return [dataclasses.replace(make_cell(name, 7, units, seed), precision=precision) for seed in (0, 1)]


@pytest.mark.parametrize(
    ("name", "rows", "steps", "units"),
    [(name, 13, 21, 46) for name in [*CELLS, "LSTMCell", "OptimizedLSTMCell", "GRUCell"]]
    + [
        ("lstm", 1, 1, 1),
        ("gru", 1, 500, 16),
        ("lstm", 509, 9, 128),
        ("gru", 37, 30, 200),
        ("lstm", 9, 30, 256),
    ],
)
def test_the_highest_precision_matches_lax_scan(name, rows, steps, units):
    cells, (xs, options) = pair(name, units), ragged(rows, steps)
    got, want = (gradient(each, cells, xs, **options)(cells, xs) for each in ("fused", "scan"))
    assert_close(got, want, 2e-5)


def test_random_steps(launches, monkeypatch):
    """The kernel takes about half of them, and the portable loop the rest."""
    monkeypatch.setattr(gpu, "is_faster", lambda *_: True)
    served = []
    for seed in range(24):
        launches_before = len(launches)
        random_steps.check(seed, [None])
        if len(launches) > launches_before:
            served.append(seed)
    assert len(served) >= 12, served


def largest_error(got, want):
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    return np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs])


@pytest.mark.parametrize("precision", ["default", "BF16_BF16_F32"])
@pytest.mark.parametrize(
    ("name", "rows", "units"),
    [("lstm", 5, 12), ("reset-before-gru", 19, 100), ("gru", 250, 256), ("gru", 7, 300), ("lstm", 125, 512)],
)
def test_lower_precisions_are_no_worse_than_in_xla_and_repeatable(name, rows, units, precision):
    exact, cells, (xs, options) = pair(name, units), pair(name, units, precision), ragged(rows, 40)
    want = gradient("scan", exact, xs, **options)(exact, xs)
    fused, portable = (gradient(each, cells, xs, **options) for each in ("fused", "xla"))
    got = fused(cells, xs)
    assert largest_error(got, want) < 1.3 * largest_error(portable(cells, xs), want) < 2e-2
    for _ in range(20):  # a race between blocks would show as a result that moves
        assert_close(fused(cells, xs), got, 0)


def test_the_default_precision_keeps_sixteen_bits_of_tiny_and_huge_states():
    weights, sizes = np.linalg.qr(noise(64, 64))[0], np.geomspace(1e-30, 1e30, 8, dtype=np.float32)[:, None]
    step = lambda h, _: (jnp.matmul(h, weights, precision="default"), ())  # noqa: E731
    got, _ = seqjax.scan(step, sizes * noise(8, 64), noise(8, 1, 1), implementation="fused")
    assert_close(got / sizes, noise(8, 64).astype(np.float64) @ weights, 2e-5)


@pytest.mark.parametrize("units", [40, 300])
def test_nan_in_real_data_stays_in_its_row(units):
    cells, xs = pair("lstm", units, "default"), noise(11, 6, 7)
    xs[4, 2, 0] = np.nan
    (_, dx), (_, ys) = gradient("fused", cells, xs)(cells, xs)
    assert np.isnan(ys[4, 2:, :units]).all() and np.isfinite(ys[4, :2, :units]).all()
    for a in (ys, dx):
        assert np.flatnonzero(np.isnan(a).any((1, 2))).tolist() == [4]


def test_the_kernel_runs_under_shard_map():
    cells, xs = pair("gru", 40), noise(4, 9, 7)
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))

    def loss(cells, xs, implementation="fused"):
        return jnp.sin(seqjax.bidirectional(*cells, None, xs, implementation=implementation)[1]).sum(0)

    spread = jax.shard_map(loss, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data"))
    compiled = jax.jit(jax.grad(lambda *args: spread(*args).sum())).lower(cells, xs).compile()
    assert "mosaic_gpu" in compiled.as_text()
    assert_close(compiled(cells, xs), jax.grad(lambda cells: loss(cells, xs, "scan").sum())(cells))


FUNCTIONS = {
    jax.nn.sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    jax.nn.softplus: lambda x: np.logaddexp(x, 0),
} | {
    getattr(jnp, name): getattr(np, name)
    for name in ["tanh", "exp", "expm1", "log", "log1p", "sqrt", "sign", "floor", "ceil"]
}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda f: f.__name__)
def test_accuracy_saturation_infinities_and_nan(function):
    sizes = np.concatenate([np.geomspace(1e-30, 1e38, 2000), np.linspace(0, 110, 4000), [np.inf, np.nan]])
    xs = np.concatenate([sizes, -sizes]).astype(np.float32)
    got, _ = seqjax.scan(lambda h, _: (function(h), ()), xs, noise(1, 1), implementation="fused")
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[function](xs.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, expected, rtol=8e-7, atol=2e-38)
    if function in (jnp.tanh, jax.nn.sigmoid):
        assert (got[abs(xs) > 105] == expected[abs(xs) > 105]).all()
