"""Every cell, implementation and direction, against a float64 NumPy loop that PyTorch confirms."""

import functools

import float64
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from float64 import in_float64, sigmoid
from support import CELLS, assert_close, make_cell, noise, randomized

import seqjax

INPUTS, HIDDEN, LENGTHS = 7, 19, np.array([6, 1, 4, 6, 3])
ACTIVATIONS = {"tanh": np.tanh, "sigmoid": sigmoid, "relu": lambda x: np.where(x.real > 0, x, 0)}


def textbook_step(name, weights, state, x):
    """The equations of Elman 1990, Graves 2013 and Cho et al. 2014. `state` is [h] or [c, h]."""
    (w, u, b, *extra), h = weights, state[-1]
    if "lstm" in name:
        i, f, g, o = np.hsplit(x @ w + h @ u + b, 4)
        p_i, p_f, p_o = extra or (0, 0, 0)
        c = sigmoid(f + p_f * state[0]) * state[0] + sigmoid(i + p_i * state[0]) * np.tanh(g)
        return [c, sigmoid(o + p_o * c) * np.tanh(c)]
    if "gru" in name:
        (x_r, x_z, x_n), (u_r, u_z, u_n) = np.hsplit(x @ w + b, 3), np.hsplit(u, 3)
        r, z = sigmoid(x_r + h @ u_r), sigmoid(x_z + h @ u_z)
        n = np.tanh(x_n + (r * (h @ u_n + extra[0]) if extra else (r * h) @ u_n))
        return [(1 - z) * n + z * h]
    return [ACTIVATIONS[name](x @ w + h @ u + b)]


def textbook_loop(name, reverse, weights, state, xs):
    """The leaves of the final state, then the outputs."""
    ys = np.zeros((*xs.shape[:2], HIDDEN), xs.dtype)
    for t in range(xs.shape[1])[:: -1 if reverse else 1]:
        real = t < LENGTHS[:, None]
        new = textbook_step(name, weights, state, xs[:, t])
        state = [np.where(real, a, b) for a, b in zip(new, state, strict=True)]
        ys[:, t] = real * new[-1]
    return [*state, ys]


def case(name):
    cell, xs = make_cell(name, INPUTS, HIDDEN), noise(len(LENGTHS), 6, INPUTS)
    return cell, randomized(cell.initial_carry(xs[:, 0])), xs


@functools.cache
def in_numpy(name, reverse):
    """The outputs of a case, and the gradients of the sum of their sines."""
    cell, carry, xs = case(name)
    args = in_float64([jax.tree.leaves(cell), jax.tree.leaves(carry), xs])
    loop = functools.partial(textbook_loop, name, reverse)
    return loop(*args), float64.gradient(lambda *args: sum(np.sin(a).sum() for a in loop(*args)), *args)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", CELLS)
def test_values_and_gradients(name, reverse, implementation):
    def loss(*args):
        outputs = seqjax.scan(*args, lengths=LENGTHS, reverse=reverse, implementation=implementation)
        return sum(jnp.sin(a).sum() for a in jax.tree.leaves(outputs)), outputs

    gradients, outputs = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*case(name))
    assert_close((outputs, gradients), in_numpy(name, reverse))


def pytorch_layer(torch, name, weights, carry, xs, reverse):
    """One direction of PyTorch's bidirectional layer, on a packed batch."""
    w, u, b, *extra = weights
    kinds = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU}
    layer = kinds.get(name, functools.partial(torch.nn.RNN, nonlinearity=name))(
        INPUTS, HIDDEN, bidirectional=True
    )
    recurrent_bias = torch.cat([0 * b[: 2 * HIDDEN], extra[0]]) if extra else 0 * b
    named = {"weight_ih_l0": w.T, "weight_hh_l0": u.T, "bias_ih_l0": b, "bias_hh_l0": recurrent_bias}
    named |= {f"{key}_reverse": value for key, value in named.items()}
    packed = torch.nn.utils.rnn.pack_padded_sequence(xs, LENGTHS, batch_first=True, enforce_sorted=False)
    start = tuple(torch.stack([leaf, leaf]) for leaf in carry[::-1])
    ys, finals = torch.func.functional_call(
        layer.double(), named, (packed, start if name == "lstm" else start[0])
    )
    ys, _ = torch.nn.utils.rnn.pad_packed_sequence(ys, batch_first=True)
    finals = finals[::-1] if name == "lstm" else [finals]
    return [*(leaf[int(reverse)] for leaf in finals), ys.chunk(2, dim=-1)[reverse]]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", ["tanh", "relu", "lstm", "gru"])
def test_the_equations_are_pytorchs(name, reverse, torch):
    weights, state, (xs,) = (
        [torch.tensor(a, requires_grad=True) for a in jax.tree.leaves(tree)]
        for tree in in_float64(case(name))
    )
    outputs = pytorch_layer(torch, name, weights, state, xs, reverse)
    gradients = torch.autograd.grad(sum(a.sin().sum() for a in outputs), [*weights, *state, xs])
    assert_close(in_numpy(name, reverse), [a.detach().numpy() for a in (*outputs, *gradients)], 1e-12)


@pytest.mark.parametrize("name", CELLS)
def test_cell_takes_any_batch_axes_and_fits_lax_scan(name):
    cell, xs = make_cell(name, 3, 5), jnp.asarray(noise(4, 2, 3, 3))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.lax.scan(cell, cell.initial_carry(xs[0]), xs)
        assert_close(got, seqjax.scan(cell, None, xs, time_major=True))


def zeroed(cell, **values):
    cell = jax.tree.map(jnp.zeros_like, cell)
    return type(cell)(**vars(cell) | {name: jnp.array(value) for name, value in values.items()})


def test_reset_after_gru_has_a_recurrent_candidate_bias(implementation):
    cell = zeroed(make_cell("gru", 1, 1), candidate_bias=[1.0])
    h, _ = seqjax.scan(cell, None, jnp.zeros((1, 1)), implementation=implementation)
    assert h.item() == pytest.approx(0.2311, abs=1e-4)


def test_forget_bias_is_in_the_parameters_and_survives_export(implementation):
    bias = seqjax.LSTMCell.init(jax.random.key(0), 1, 1).bias
    assert bias.tolist() == [0, 1, 0, 0]
    cell, start = zeroed(make_cell("lstm", 1, 1), bias=bias), seqjax.LSTMState(jnp.ones(1), jnp.zeros(1))
    run = jax.jit(lambda x: seqjax.scan(cell, start, x, implementation=implementation)[0].c)
    x = jnp.zeros((1, 1))
    exported = jax.export.export(run, platforms=[x.device.platform.replace("gpu", "cuda")])(x)
    assert [run(x).item(), exported.call(x).item()] == pytest.approx([0.7311] * 2, abs=1e-4)


@pytest.mark.parametrize("name", ["tanh", "peephole-lstm", "gru"])
def test_bfloat16_parameters_and_inputs_keep_a_float32_state(name, implementation):
    cell, xs = (
        CELLS[name](jax.random.key(0), 3, 5, dtype=jnp.bfloat16),
        jnp.asarray(noise(2, 4, 3), jnp.bfloat16),
    )
    assert {leaf.dtype.name for leaf in jax.tree.leaves(cell)} == {"bfloat16"}

    def loss(cell, xs, implementation):
        carry, ys = seqjax.scan(cell, None, xs, implementation=implementation)
        return ys.sum(), carry

    both = jax.jit(jax.grad(loss, (0, 1), has_aux=True), static_argnums=2)
    gradients, carry = both(cell, xs, implementation)
    wide_gradients, wide_carry = both(*jax.tree.map(lambda a: a.astype(jnp.float32), (cell, xs)), "scan")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(carry)} == {"float32"}
    assert_close(carry, wide_carry)
    assert_close(gradients, wide_gradients, 2e-2)


@pytest.mark.parametrize("name", ["tanh", "lstm", "gru"])
def test_each_gate_starts_orthogonal(name):
    weights = np.asarray(CELLS[name](jax.random.key(0), 3, 8).recurrent_weights)
    for block in np.hsplit(weights, weights.shape[1] // 8):
        assert_close(block.T @ block, np.eye(8))
