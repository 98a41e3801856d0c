"""`gradient_flow`, against products of slopes, and what it shows of the built-in cells."""

import dataclasses
import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from matplotlib.figure import Figure
from support import noise

import seqjax


def test_lags_count_real_steps_from_each_rows_end():
    def step(carry, x, gain):
        return {"h": gain * x * carry["h"], "count": carry["count"] + 1}, x

    xs = np.array([[7, 2, 1e-30, 3, np.nan], [7, np.nan, -5, np.nan, np.nan], [np.nan] * 5], np.float32)
    carry = {"h": np.ones((3, 2), np.float32), "count": np.zeros(3, int)}
    flow = jax.jit(functools.partial(seqjax.gradient_flow, step))(
        xs,
        carry=carry,
        lengths=np.array([4, 3, 0]),
        mask=np.array([[1] * 5, [1, 0, 1, 1, 1], [1] * 5]),
        context=np.array([1.0, 2, 3]),
    )
    np.testing.assert_allclose(flow, [1, (3 + 10) / 2, 3e-30, 6e-30, np.nan], rtol=1e-5)


def test_it_vanishes_explodes_or_survives():
    @jax.jit
    def flows(key, xs):
        tanh = seqjax.RNNCell.init(key, 8, 32)
        cells = {
            "sigmoid": dataclasses.replace(tanh, activation="sigmoid"),
            "tanh": tanh,
            "relu": dataclasses.replace(
                tanh, activation="relu", recurrent_weights=2 * tanh.recurrent_weights
            ),
            "lstm": seqjax.LSTMCell.init(key, 8, 32, forget_bias=5.0),
            "gru": seqjax.GRUCell.init(key, 8, 32, forget_bias=5.0),
        }
        return {name: seqjax.gradient_flow(cell, xs)[50] for name, cell in cells.items()}

    flow = jax.device_get(flows(jax.random.key(0), noise(8, 100, 8)))
    assert flow["sigmoid"] < 1e-25 and flow["tanh"] < 1e-5 and flow["relu"] > 1e5
    assert 0.1 < flow["lstm"] < 10 and 0.1 < flow["gru"] < 10


def test_a_flax_cell_gives_its_own_carry_and_an_integer_carry_is_refused():
    cell = nnx.eval_shape(lambda: nnx.LSTMCell(3, 4, rngs=nnx.Rngs(0)))
    assert nnx.eval_shape(seqjax.gradient_flow, cell, jnp.ones((2, 6, 3))).shape == (6,)
    with pytest.raises(ValueError, match="floating leaf"):
        seqjax.gradient_flow(lambda n, x: (n + 1, x), np.ones(3), carry=0)


def test_the_plot_shows_each_flow_under_its_name_as_typed():
    flows = {"_a": [1, 0.1, 0], r"$\wrong$": [1, np.inf, np.nan]}
    axes = seqjax.plot_gradient_flow(flows, Figure().subplots())
    axes.figure.savefig(io.BytesIO())
    assert [text.get_text() for text in axes.get_legend().get_texts()] == list(flows)
    np.testing.assert_array_equal([line.get_ydata() for line in axes.lines], list(flows.values()))


@pytest.mark.usefixtures("on_cpu")
def test_a_sharded_batch_gives_the_same_flow():
    def flow(xs, lengths):
        return seqjax.gradient_flow(lambda h, x: (h * x, h), xs, carry=xs[:, 0], lengths=lengths)

    batch = np.float32([[9, 2, 3], [9, 5, 9]]), np.array([3, 2])
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        batch = jax.device_put(batch, jax.P("rows"))
        np.testing.assert_allclose(jax.jit(flow)(*batch), [1, 4, 6])
        by_device = jax.jit(jax.shard_map(flow, out_specs=jax.P("rows")))(*batch)
    np.testing.assert_allclose(by_device, [1, 3, 6, 1, 5, np.nan])
