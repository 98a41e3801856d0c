"""Linear cells: their equations, and the form that is parallel in time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import add, assert_close, kernels_and_loops, noise, randomized

import seqjax
from seqjax import LinearCell, LRUCell, MinGRUCell, MinLSTMCell, engine


def make(kind):
    return randomized(jax.eval_shape(lambda: kind.init(jax.random.key(0), 3, 4)), scale=0.5)


def in_float64(cell, xs):
    """One row's outputs by the equations of the papers, with complex numbers for the LRU."""
    cell, xs = jax.tree.map(lambda a: np.asarray(a, np.float64), (cell, xs))
    if isinstance(cell, LRUCell):
        real, imag = np.split(xs @ cell.input_weights, 2, -1)
        b = np.exp(cell.log_gain) * (real + 1j * imag)
        a = np.broadcast_to(np.exp(-np.exp(cell.log_decay) + 1j * np.exp(cell.log_phase)), b.shape)
    else:
        *gates, candidate = np.split(xs @ cell.input_weights + cell.bias, cell.gates, -1)
        i, f = 1 / (1 + np.exp(-np.array(gates if len(gates) == 2 else [gates[0], -gates[0]])))
        a, b = f / (f + i), i / (f + i) * candidate
    for t in range(1, len(xs)):
        b[t] += a[t] * b[t - 1]
    if not isinstance(cell, LRUCell):
        return b
    real, minus_imag = np.split(cell.output_weights, 2)
    return (b @ (real - 1j * minus_imag)).real + xs @ cell.skip_weights


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("kind", [MinGRUCell, MinLSTMCell, LRUCell])
def test_equations_and_the_kernel_as_the_default_on_a_cpu(kind):
    cell, xs = make(kind), noise(9, 3)
    assert_close(seqjax.scan(cell, None, xs)[1], in_float64(cell, xs))
    gradient = jax.grad(lambda cell: seqjax.scan(cell, None, xs)[1].sum())
    kernels, loops = kernels_and_loops(gradient, cell)
    assert (len(kernels), loops) == (2, 0)


def test_the_parallel_form_is_accurate_over_65536_steps():
    cell, xs = MinGRUCell.init(jax.random.key(0), 3, 4, forget_bias=5.0), noise(65_536, 3)
    assert_close(seqjax.scan(cell, None, xs, implementation="parallel")[1], in_float64(cell, xs), 2e-6)


def test_the_min_lstm_survives_gates_that_both_underflow():
    cell = MinLSTMCell(jnp.zeros((1, 3)), jnp.array([-200.0, -200, 4]))
    assert_close(cell(jnp.array([2.0]), jnp.ones(1))[1], np.array([3.0]))


def test_the_lru_starts_on_its_ring_with_unit_gain():
    cell = LRUCell.init(jax.random.key(0), 3, 5, state_size=8, radii=(0.5, 0.8), max_phase=0.1)
    radius = np.exp(-np.exp(cell.log_decay))
    assert 0.5 <= radius.min() < radius.max() <= 0.8 and np.exp(cell.log_phase).max() <= 0.1
    assert_close(radius**2 + np.exp(cell.log_gain) ** 2, np.ones(8))


class Turning(LinearCell):
    """Its a is a matrix, so the order of products matters. It has a context, and is NaN at x = 0."""

    multiply = staticmethod(jnp.matmul)

    def coefficients(self, x, gain):
        return jnp.outer(x, x[::-1]) + gain * jnp.eye(2), jnp.log(x * x)

    def initial_carry(self, x):
        return x


def test_a_nan_stays_in_its_segment_and_row():
    clean, gain = noise(2, 5, 2), noise(2)
    dirty, ids = clean.copy(), np.array([[0, 1, 1, 2, 2]] * 2)
    dirty[0, 1], dirty[1, 4] = np.nan, 0

    def run(xs, implementation):
        options = {"lengths": [5, 4], "segment_ids": ids, "context": gain, "implementation": implementation}
        ys, pull_back = jax.vjp(lambda xs: seqjax.scan(Turning(), None, xs, **options)[1], xs)
        return ys, pull_back(jnp.ones_like(ys))[0]

    got, wanted = (jax.jit(run, static_argnums=1)(*args) for args in [(dirty, "parallel"), (clean, "scan")])
    spoiled = (ids == 1) & [[True], [False]]
    assert np.isnan(got[0][spoiled]).all()
    assert_close(*([np.asarray(a)[~spoiled] for a in results] for results in (got, wanted)))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_run_in_parallel_by_default(platform, monkeypatch):
    monkeypatch.setattr(engine, "default_platform", lambda: platform)
    cell, xs, options = (
        make(LRUCell),
        noise(2, 5, 3),
        {"lengths": [5, 2], "segment_ids": np.eye(2, 5, dtype=int)},
    )
    assert seqjax.explain(cell, None, xs, **options).startswith("parallel")
    assert seqjax.explain(cell, None, xs, implementation="scan").startswith("scan")
    gradient = jax.jit(jax.grad(lambda cell: seqjax.scan(cell, None, xs, **options)[1].sum()))
    assert "while" not in gradient.trace(cell).lower(lowering_platforms=(platform,)).as_text()


def test_only_linear_cells_run_in_parallel():
    class Squashed(Turning):
        def __call__(self, h, x):
            return add(jnp.tanh(h), x)

    for step in (add, Squashed()):
        with pytest.raises(ValueError, match=r"'parallel' needs a `seqjax\.LinearCell`"):
            seqjax.scan(step, 0.0, jnp.ones(3), implementation="parallel")


def test_wrong_sizes():
    with pytest.raises(ValueError, match="takes inputs of 3 features"):
        seqjax.scan(make(LRUCell), None, jnp.ones((2, 5)))
    with pytest.raises(ValueError, match="has a state of widths"):
        seqjax.scan(make(MinGRUCell), jnp.ones(1), jnp.ones((2, 3)))
    with pytest.raises(ValueError, match="radii"):
        LRUCell.init(jax.random.key(0), 3, 4, radii=(0.9, 1.1))
