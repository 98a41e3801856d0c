"""From Flax, against Flax; and each library's cells and modules inside the other's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conversions import HIDDEN, INPUTS, LENGTHS, REAL, X, assert_loads_again, assert_same, randomize, run
from flax import linen, nnx
from support import assert_close, make_cell, randomized

import seqjax
from seqjax.interop import FlaxCell, from_flax

CELLS = ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "SimpleCell"]
AS_FLAX = {"seq_lengths": LENGTHS, "return_carry": True}


def nnx_cell(name, inputs=INPUTS, **options):
    return randomize(nnx.eval_shape(lambda: getattr(nnx, name)(inputs, HIDDEN, rngs=nnx.Rngs(0), **options)))


def linen_variables(module, *args):
    return jax.device_put(randomized(jax.eval_shape(module.init, jax.random.key(0), *args), scale=0.5))


def without_padding(carry, ys):
    return carry, np.where(REAL[..., None], ys, 0)


def in_nnx(module):
    return without_padding(*nnx.jit(lambda module: module(X, **AS_FLAX))(module))


@pytest.mark.parametrize("name", CELLS)
def test_nnx_cells_match_converted_and_unconverted(name, tmp_path):
    rnn = nnx.RNN(nnx_cell(name))
    model, expected = from_flax(rnn), in_nnx(rnn)
    assert_close(run(model), expected)
    assert_close(run(seqjax.nn.Recurrent(rnn.cell)), expected)
    assert_same(from_flax(rnn.cell), model)
    assert_loads_again(model, tmp_path)


@pytest.mark.filterwarnings("ignore:(keep_rngs|carry_init)")
@pytest.mark.parametrize("option", [{"keep_rngs": True}, {"carry_init": nnx.initializers.constant(0)}])
@pytest.mark.parametrize("name", CELLS)
def test_options_that_change_no_result_are_converted(name, option):
    assert_same(from_flax(nnx_cell(name, **option)), from_flax(nnx_cell(name)))


def test_gates_that_share_a_linear_map_are_converted():
    rnn = nnx.RNN(nnx_cell("LSTMCell"))
    rnn.cell.hf = rnn.cell.hi
    assert_close(run(from_flax(rnn)), in_nnx(rnn))


def with_a_rounded_product():
    cell = nnx_cell("GRUCell")
    cell.dense_h.dot_general = lambda *args, **options: jax.lax.dot_general(*args, **options).round()
    return cell


@pytest.mark.parametrize("name", CELLS)
def test_linen_cells_match(name):
    rnn = linen.RNN(getattr(linen, name)(HIDDEN), reverse=name == "GRUCell", keep_order=True)
    variables = linen_variables(rnn, X)
    model = from_flax(rnn, variables)
    assert_close(run(model), without_padding(*jax.jit(lambda: rnn.apply(variables, X, **AS_FLAX))()))
    assert_same(from_flax(rnn.bind(variables)), model)
    assert_same(from_flax(rnn.cell, variables["params"]["cell"]), model)


def test_a_reversed_model_tells_apart_segment_ids_that_differ_in_their_high_bits():
    model = from_flax(nnx.RNN(nnx_cell("SimpleCell"), reverse=True, keep_order=True))
    ids = np.cumsum(X[..., 0] > 0, 1)
    assert_close(run(model, segment_ids=ids << 32), run(model, segment_ids=ids))


def test_bidirectional_layers_match_with_any_activation_and_merge():
    cells = nnx_cell("GRUCell", gate_fn=nnx.hard_sigmoid, activation_fn=nnx.gelu), nnx_cell("SimpleCell")
    layer = nnx.Bidirectional(*map(nnx.RNN, cells), merge_fn=jnp.maximum)
    model = from_flax(layer)
    assert_close(run(model), in_nnx(layer))
    assert (model.cells[0][0].gate_activation, model.out_features) == ("hard_sigmoid", HIDDEN)
    assert from_flax(nnx.Bidirectional(*map(nnx.RNN, cells), merge_fn=lambda a, b: a + b)).merge == "sum"


def test_a_linen_stack_matches():
    def layer():
        return linen.Bidirectional(*(linen.RNN(linen.SimpleCell(HIDDEN)) for _ in "fb"), time_major=True)

    stack = linen.Sequential([layer(), layer()])
    variables = linen_variables(stack, X)
    model = from_flax(stack, variables)
    assert (model.merge, model.time_major) == ("concat", True)
    assert_close(run(model, lengths=None)[1], jax.jit(stack.apply)(variables, X))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nnx.RNN(nnx_cell("GRUCell"), reverse=True), "keep_order=False"),
        (lambda: nnx_cell("SimpleCell", residual=True), "residual"),
        (lambda: linen.GRUCell(4, carry_init=linen.initializers.ones), "carry_init"),
        (lambda: nnx_cell("GRUCell", promote_dtype=lambda arrays, **_: arrays), "promote_dtype"),
        (with_a_rounded_product, "dot_general"),
        (lambda: linen.MGUCell(4), "got a MGUCell"),
        (lambda: type("Mine", (linen.GRUCell,), {})(4), "got a Mine"),
        (lambda: linen.RNN(linen.GRUCell(4)), r"from_flax\(module, variables\)"),
        (lambda: linen.GRUCell(4).bind({"params": {"ii": {}}}), "cannot have the parameters"),
        (lambda: [nnx.RNN(nnx_cell("GRUCell"), time_major=each) for each in (True, False)], "time_major"),
    ],
)
def test_what_seqjax_lacks_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        from_flax(make())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class OneRow:
    """A cell that cannot take a batch."""

    weights: jax.Array

    def initial_carry(self, x):
        return jnp.ones(HIDDEN)

    def __call__(self, h, x):
        h = jnp.tanh(self.weights @ jnp.concatenate([h, x]))
        return h, h


@pytest.mark.parametrize(
    "make",
    [
        lambda: seqjax.LearnedCarry(make_cell("peephole-lstm", INPUTS, HIDDEN), (X[0, :4, 0], X[1, :4, 0])),
        lambda: randomized(OneRow(np.zeros((HIDDEN, HIDDEN + INPUTS)))),
    ],
)
def test_our_cells_train_inside_nnx_rnn(make):
    def loss(carry, ys):
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves((carry, jnp.where(REAL[..., None], ys, 0))))

    rnn, ours = nnx.RNN(FlaxCell(make())), seqjax.nn.Recurrent(make(), implementation="scan")
    got = nnx.jit(nnx.value_and_grad(lambda rnn: loss(*rnn(X, **AS_FLAX))))(rnn)
    expected = nnx.jit(nnx.value_and_grad(lambda ours: loss(*ours(X, lengths=LENGTHS, return_carry=True))))(
        ours
    )
    assert_close(got, expected)


def test_our_modules_train_inside_linen():
    class Tagger(linen.Module):
        @linen.compact
        def __call__(self, x, lengths):
            return nnx.bridge.to_linen(seqjax.nn.GRU, INPUTS, HIDDEN, name="gru")(x, lengths=lengths)

    variables = linen_variables(Tagger(), X, LENGTHS)
    got = jax.jit(jax.value_and_grad(lambda v: jnp.sin(Tagger().apply(v, X, LENGTHS)).sum()))(variables)
    model = nnx.eval_shape(lambda: seqjax.nn.GRU(INPUTS, HIDDEN, implementation="scan", rngs=nnx.Rngs(0)))
    nnx.update(model, jax.tree.structure(nnx.state(model)).unflatten(jax.tree.leaves(variables)))
    assert_close(got, nnx.jit(nnx.value_and_grad(lambda m: jnp.sin(m(X, lengths=LENGTHS)).sum()))(model))
