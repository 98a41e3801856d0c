"""Bidirectional layers, stacks, streaming, pooling and the NNX modules."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import add, assert_close, make_cell, noise

import seqjax

MERGES = {
    "concat": lambda a, b: np.concatenate([a, b], -1),
    "sum": np.add,
    "mean": lambda a, b: (a + b) / 2,
    "product": np.multiply,
}
LENGTHS = np.array([4, 0, 2])


@pytest.mark.parametrize("names", [("lstm", "lstm"), ("gru", "tanh")])
@pytest.mark.parametrize("merge", MERGES)
def test_bidirectional_is_two_scans(merge, names, implementation):
    cells, xs = [make_cell(name, 2, 3, seed) for seed, name in enumerate(names)], noise(3, 4, 2)
    (forward, first), (backward, second) = (
        seqjax.scan(cell, None, xs, lengths=LENGTHS, reverse=bool(i), implementation="scan")
        for i, cell in enumerate(cells)
    )
    got = seqjax.bidirectional(*cells, None, xs, merge=merge, lengths=LENGTHS, implementation=implementation)
    assert_close(got, ((forward, backward), MERGES[merge](first, second)))


def test_a_merge_function_leaves_padding_zero(implementation):
    options = {"merge": lambda a, b: a / b + 1, "lengths": 2, "implementation": implementation}
    run = lambda xs: seqjax.bidirectional(add, add, (0.0, 0.0), xs, **options)[1]  # noqa: E731
    assert run(jnp.array([1.0, 1, 9])).tolist() == [1.5, 3, 0]
    assert jax.grad(lambda xs: run(xs).sum())(jnp.array([1.0, 1, 9])).tolist() == [1.25, -1.25, 0]


def test_a_merge_function_gets_no_gradient_from_padding():
    def total(w):
        merge = lambda a, b: w * jnp.log(a * b)  # noqa: E731
        return seqjax.bidirectional(add, add, (0.0, 0.0), jnp.array([2.0, 9]), lengths=1, merge=merge)[
            1
        ].sum()

    assert jax.grad(total)(1.0) == pytest.approx(np.log(4))


def test_two_bidirectional_layers_of_sums(implementation):
    step = lambda h, x: add(h, x.sum())  # noqa: E731
    xs = jnp.array([[1.0], [2], [3]])
    finals, ys = seqjax.stack([(step, step)] * 2, [(0.0, 0.0)] * 2, xs, implementation=implementation)
    assert ys.tolist() == [[7, 24], [15, 17], [24, 9]]
    assert jax.tree.map(float, finals) == ((6, 6), (24, 24))
    assert seqjax.pool(ys, "final", bidirectional=True).tolist() == [24, 24]


@pytest.mark.parametrize("side", [0, 1])
def test_the_directions_do_not_share_gradients(side, implementation):
    def half(cells):
        _, ys = seqjax.bidirectional(*cells, None, noise(2, 4, 2), implementation=implementation)
        return jnp.split(ys, 2, -1)[side].sum()

    gradients = jax.grad(half)([make_cell("gru", 2, 3, seed) for seed in (0, 1)])
    assert all(leaf.any() for leaf in jax.tree.leaves(gradients[side]))
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients[1 - side]))


@pytest.mark.parametrize("layer", [seqjax.nn.RNN, seqjax.nn.LSTM, seqjax.nn.GRU])
def test_streaming_equals_one_pass(layer, implementation):
    model, xs = layer(2, 3, num_layers=2, implementation=implementation, rngs=nnx.Rngs(0)), noise(3, 4, 2)
    carry, first = model.step(None, xs[:, 0])
    carry, middle = model.stream(carry, xs[:, 1:3])
    carry, last = model.step(carry, xs[:, 3])
    streamed = jnp.concatenate([first[:, None], middle, last[:, None]], 1)
    assert_close((carry, streamed), model(xs, return_carry=True))


def test_a_bidirectional_model_refuses_to_stream():
    model = seqjax.nn.GRU(2, 3, bidirectional=True, rngs=nnx.Rngs(0))
    for call, x in [(model.stream, noise(3, 4, 2)), (model.step, noise(3, 2))]:
        with pytest.raises(ValueError, match="cannot be streamed"):
            call(None, x)


def test_carries_are_by_layer_and_direction_with_the_batch_first(implementation):
    model = seqjax.nn.LSTM(
        2, 3, num_layers=3, bidirectional=True, implementation=implementation, rngs=nnx.Rngs(0)
    )
    carry, ys = model(noise(7, 4, 2), return_carry=True)
    assert jax.tree.map(len, carry) == ((seqjax.LSTMState(7, 7),) * 2,) * 3
    assert_close(
        jnp.concatenate([state.h for state in carry[-1]], -1), seqjax.pool(ys, "final", bidirectional=True)
    )


def test_dropout_acts_between_layers_and_only_in_training(implementation):
    def build(**options):
        return seqjax.nn.GRU(
            2, 8, implementation=implementation, rngs=nnx.Rngs(params=0, dropout=1), **options
        )

    xs, model = noise(3, 4, 2), build(num_layers=2, dropout=0.5)
    first, second = (nnx.jit(lambda model: model(xs, lengths=LENGTHS))(model) for _ in range(2))
    assert not np.allclose(first, second) and first[0].all() and not first[1].any()
    model.eval()
    assert_close(jax.jit(lambda xs: model(xs))(xs), build(num_layers=2)(xs))


def test_lengths_do_not_retrace(implementation):
    model, traces = seqjax.nn.LSTM(2, 3, implementation=implementation, rngs=nnx.Rngs(0)), []

    @jax.jit
    def run(xs, lengths):
        traces.append(None)
        return model(xs, lengths=lengths)

    assert [int(run(noise(1, 8, 2), jnp.array([n])).any(-1).sum()) for n in (3, 4, 5)] == [3, 4, 5]
    assert len(traces) == 1


class OwnModule(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(5, 3, rngs=nnx.Rngs(0))

    def initial_carry(self, x):
        return jnp.zeros(3)

    def __call__(self, h, x):
        h = jnp.tanh(self.linear(jnp.concatenate([h, x])))
        return h, h


@pytest.mark.parametrize(
    "build",
    [lambda: make_cell("peephole-lstm", 2, 3), lambda: nnx.GRUCell(2, 3, rngs=nnx.Rngs(0)), OwnModule],
)
def test_recurrent_trains_any_cell(build, implementation):
    cell, xs = build(), noise(3, 4, 2)
    model = seqjax.nn.Recurrent(cell, implementation=implementation)
    gradients = nnx.grad(lambda model: model(xs, lengths=LENGTHS).sum())(model)
    expected = jax.grad(
        lambda cell: seqjax.scan(cell, None, xs, lengths=LENGTHS, implementation="scan")[1].sum()
    )(cell)
    assert_close(
        *(sorted(jax.tree.leaves(tree), key=lambda a: abs(a).sum()) for tree in (gradients, expected))
    )
    assert_close(model.step(None, xs[:, 0])[1], model(xs)[:, 0])


@pytest.mark.parametrize("mode", ["mean", "max", "final"])
def test_pooling_reads_only_real_steps(mode):
    ys, mask = (
        noise(4, 5, 2) - 3,
        np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 0, 0, 0, 0]], bool),
    )
    summary = {
        "mean": lambda y: y.mean(0),
        "max": lambda y: y.max(0),
        "final": lambda y: [y[-1, 0], y[0, 1]],
    }[mode]
    expected = np.array([summary(y[m]) if m.any() else [0, 0] for y, m in zip(ys, mask, strict=True)])
    ys[~mask] = np.nan
    pooled, pull_back = jax.vjp(lambda ys: seqjax.pool(ys, mode, mask=mask, bidirectional=True), ys)
    (gradient,) = pull_back(jnp.ones_like(pooled))
    assert_close(pooled, expected)
    assert_close(gradient.sum(1), mask.any(1)[:, None] * np.ones(2))
    assert not gradient[~mask].any()


def test_a_stack_keeps_its_batch_axes_when_a_layer_returns_scalars(implementation):
    layers, start = [lambda h, x: add(h, x.sum()), add], [jnp.zeros(2)] * 2
    _, ys = seqjax.stack(layers, start, jnp.ones((2, 3, 4)), implementation=implementation)
    assert ys.tolist() == [[4, 12, 24]] * 2


def test_streaming_integer_tokens():
    embed = lambda h, token: add(h, jnp.array([1.0, 10])[token])  # noqa: E731
    assert seqjax.stack_step([embed], [jnp.ones(2)], jnp.array([1, 0]), batch_ndim=1)[1].tolist() == [11, 2]


def test_recurrent_keeps_every_leaf_and_variable_of_a_pytree():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Awkward:
        w: dict
        w_x: jax.Array
        train: jax.Array
        offset: nnx.BatchStat

        def __call__(self, h, x):
            return add(h, x * (self.w["x"] + self.w_x + self.train) + self.offset[...])

    model = seqjax.nn.Recurrent(
        Awkward({"x": jnp.ones(1)}, jnp.full(1, 2.0), jnp.full(1, 4.0), nnx.BatchStat(jnp.full(1, 8.0)))
    )
    model.train()
    assert model(jnp.ones((1, 1)), initial_carry=[jnp.zeros(1)]).item() == 15
    assert model.step([jnp.zeros(1)], jnp.ones(1))[1].item() == 15
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 3


def test_pooling_booleans_and_complex_numbers():
    assert seqjax.pool(jnp.array([False, True]), "max", lengths=1).item() is False
    assert seqjax.pool(jnp.array([1j, 3j, 9]), "mean", lengths=2).item() == 2j
