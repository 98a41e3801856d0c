"""Variational dropout, zoneout and DropConnect, on the pure functions and on the modules."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import add, assert_close, make_cell, noise

import seqjax

KEY = jax.random.key(0)
EVERY_KIND = {"input_dropout": 0.2, "recurrent_dropout": 0.2, "zoneout": (0.3, 0.1), "drop_connect": 0.2}


class Echo:
    """Its output is its input times the recurrent mask, and its carry counts the steps."""

    def __init__(self, width=8):
        self.width = width

    def initial_carry(self, x):
        return jnp.zeros(self.width)

    def __call__(self, h, x, recurrent_mask=1.0):
        return h + 1, x[: self.width] * recurrent_mask


@pytest.mark.parametrize("kind", ["input_dropout", "recurrent_dropout"])
def test_variational_dropout_has_one_mask_over_time_and_another_for_each_row_and_call(kind, implementation):
    model = seqjax.nn.Recurrent(Echo(), implementation=implementation, rngs=nnx.Rngs(0), **{kind: 0.5})
    ys = np.concatenate([model(jnp.ones((2, 4, 8))) for _ in range(2)])
    assert np.unique(ys).tolist() == [0, 2]
    assert (ys == ys[:, :1]).all() and len(np.unique(ys[:, 0], axis=0)) == 4


def test_recurrent_dropout_leaves_a_kept_state_alone(implementation):
    cell = dataclasses.replace(make_cell("gru", 2, 8), bias=jnp.repeat(jnp.array([0.0, 100, 0]), 8))
    model = seqjax.nn.Recurrent(cell, recurrent_dropout=0.5, implementation=implementation, rngs=nnx.Rngs(0))
    assert_close(model(noise(2, 4, 2), initial_carry=[jnp.ones((2, 8))]), np.ones((2, 4, 8)), 1e-6)


def test_drop_connect_leaves_the_stored_weights_alone(implementation):
    cell, xs = make_cell("tanh", 2, 8), noise(2, 4, 2)
    model = seqjax.nn.Recurrent(cell, drop_connect=0.5, implementation=implementation, rngs=nnx.Rngs(0))
    first, second = model(xs), model(xs)
    assert not np.allclose(first, second)
    assert_close(model.cells, cell, 0)
    model.eval()
    assert_close(model(xs), seqjax.scan(cell, None, xs, implementation=implementation)[1], 0)


def test_drop_connect_scales_what_it_keeps_inside_wrappers_too():
    cell = make_cell("gru", 2, 8)
    dropped = seqjax.drop_connect(KEY, 0.5, seqjax.Checkpointed(cell)).cell
    assert np.unique(dropped.recurrent_weights / cell.recurrent_weights).tolist() == [0, 2]
    assert dropped.input_weights is cell.input_weights


@pytest.mark.parametrize("backward_width", [8, 6])
def test_each_direction_has_its_own_masks(backward_width):
    layers, options = [(Echo(), Echo(backward_width))], {"return_states": True, "implementation": "scan"}
    drawn = seqjax.Noise(KEY, recurrent_dropout=0.5, zoneout=0.5)
    _, ys, ((forward, backward),) = seqjax.stack(layers, None, jnp.ones((4, 9, 8)), noise=drawn, **options)
    assert (ys[..., :backward_width] != ys[..., 8:]).any()
    advances = np.diff(forward, axis=1, prepend=0), -np.diff(backward, axis=1, append=0)
    assert all(np.unique(a).tolist() == [0, 1] for a in advances)
    assert 0.35 < (advances[0][..., :backward_width] == advances[1]).mean() < 0.65


def test_zoneout_equals_a_loop_and_reaches_the_output(implementation):
    cell, xs = make_cell("lstm", 2, 3), noise(2, 4, 2)
    kept, mask = (noise(2, 4, 3) > 0, noise(2, 4, 3, seed=1) > 0), np.abs(noise(2, 3))
    state, ys = cell.initial_carry(xs[:, 0]), []
    for t in range(4):
        new, _ = cell((state[0], state[1] * mask), xs[:, t])
        state = [np.where(k[:, t], a, b) for k, a, b in zip(kept, state, new, strict=True)]
        ys.append(state[1])
    step = seqjax.Zoneout(seqjax.RecurrentDropout(seqjax.Checkpointed(cell)))
    got = seqjax.scan(step, None, (xs, kept), context=mask, implementation=implementation)
    assert_close(got, (state, np.stack(ys, 1)))


def test_zoneout_takes_a_rate_for_each_array_spares_integers_and_passes_context():
    def count(carry, x, amount):
        return (carry[0] + amount, carry[1] + 1, carry[2] + amount), x

    start, drawn = (jnp.zeros(50), jnp.zeros(50, int), jnp.zeros(50)), seqjax.Noise(KEY, zoneout=(0.25, 0.0))
    options = {"noise": drawn, "context": jnp.full(50, 2.0), "time_major": True}
    ((often, steps, always),), _ = seqjax.stack([count], [start], jnp.ones((40, 50, 1)), **options)
    assert often.mean() == pytest.approx(60, abs=2.5) and (steps == 40).all() and (always == 80).all()


def test_all_kinds_together_stay_on_the_kernel_and_ignore_padding(on_cpu):
    cells, xs, lengths = (
        [make_cell("lstm", 2, 3, seed) for seed in (0, 1)],
        noise(3, 4, 2),
        np.array([4, 0, 2]),
    )
    xs[2, 2:] = np.nan

    def gradient(implementation):
        def loss(cells, xs):
            options = {"lengths": lengths, "noise": seqjax.Noise(KEY, **EVERY_KIND)}
            return jnp.sin(seqjax.stack([cells], None, xs, implementation=implementation, **options)[1]).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1)))

    fused = gradient(None)
    assert_close(fused(cells, xs), gradient("scan")(cells, xs))
    assert fused.lower(cells, xs).compile().as_text().count('custom_call_target="seqjax_') == 2


def test_evaluation_turns_every_kind_off_and_training_turns_them_on():
    def build(**rates):
        return seqjax.nn.LSTM(2, 3, num_layers=2, implementation="scan", rngs=nnx.Rngs(0), **rates)

    xs, model = noise(3, 4, 2), build(dropout=0.2, **EVERY_KIND)
    plain, run = build()(xs), nnx.jit(lambda model: model(xs))
    assert_close(nnx.view(model, deterministic=True)(xs), plain, 0)
    model.eval()
    assert_close(jax.jit(lambda xs: model(xs))(xs), plain)
    model.train()
    assert not np.allclose(run(model), run(model))


def test_noise_on_a_flax_cell_and_an_explicit_mesh(on_cpu):
    cell, xs = nnx.GRUCell(2, 3, rngs=nnx.Rngs(0)), noise(4, 4, 2)
    drawn = seqjax.Noise(KEY, input_dropout=0.3, zoneout=0.3)
    run = jax.jit(lambda xs: seqjax.stack([cell], None, xs, noise=drawn, implementation="scan"))
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        sharded = run(jax.device_put(xs, jax.P("rows")))
    assert_close(sharded, run(xs))


def test_coin_flips_are_fair_and_independent():
    keys = [jax.random.key(seed) for seed in range(3)]
    flips = np.stack([seqjax.coin_flips(key, 0.3, (512, 512)) for key in keys]) - 0.3
    noise_floor = 4.5 / np.sqrt(flips.size)
    assert abs(flips.mean()) < noise_floor * 0.21**0.5
    for axis, shift in [(0, 1), *((axis, 2**n) for axis in (1, 2) for n in range(8))]:
        assert abs((flips * np.roll(flips, shift, axis)).mean()) < noise_floor * 0.21


def noisy(cell, xs=None, carry=None, **rates):
    xs = jnp.ones((3, 2)) if xs is None else xs
    return seqjax.stack([cell], carry, xs, batch_ndim=0, noise=seqjax.Noise(KEY, **rates))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: noisy(add, carry=[jnp.zeros(2)], recurrent_dropout=0.5), "keyword `recurrent_mask`"),
        (lambda: noisy(Echo(2), drop_connect=0.5), "attribute `recurrent_weights`, got a Echo"),
        (lambda: noisy(Echo(2), zoneout=(0.1, 0.1)), "one for each of its 1 arrays"),
        (lambda: noisy(Echo(2), jnp.ones(3, int), input_dropout=0.5), "floating inputs, got int32"),
        (lambda: noisy(Echo(2), zoneout=1.0), "zoneout must be at least 0 and below 1"),
        (lambda: seqjax.nn.Recurrent(Echo(), recurrent_dropout=-0.1), "recurrent_dropout must be at least 0"),
        (lambda: seqjax.nn.Recurrent(Echo(), zoneout=0.1), "zoneout=0.1 needs random state"),
        (lambda: seqjax.scan(seqjax.RecurrentDropout(Echo(2)), None, jnp.ones((3, 2))), "got no mask"),
        (lambda: seqjax.scan(seqjax.Zoneout(Echo(2)), None, jnp.ones((3, 2))), r"pair \(x, kept\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_the_dropout_layer_draws_anew_for_each_array_and_call_until_evaluation():
    layer, ones = seqjax.nn.Dropout(0.25, rngs=nnx.Rngs(0)), np.ones(4000, np.float32)
    draws = np.array([*layer((ones, ones)), layer(ones)])
    assert_close(np.unique(draws), np.float32([0, 4 / 3]))
    np.testing.assert_allclose(draws.mean(1), 1, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(3), atol=0.06)
    assert layer(ones, deterministic=True) is ones
    layer.eval()
    assert layer(ones) is ones


def test_a_bare_rate_is_no_noise():
    with pytest.raises(TypeError, match=r"noise must be a `seqjax\.Noise"):
        seqjax.stack([add], [0.0], np.ones(2), noise=0.5)
