"""Attention, against a float64 loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax
from support import assert_close, kernels_and_loops, make_cell, noise, randomized

import seqjax

KEY = jax.random.key(0)
XS, LENGTHS = noise(4, 5, 2), np.array([5, 2, 3, 0])
STATES, REAL = noise(4, 4, 3), np.array([[1, 1, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0]], bool)
STATES[~REAL] = np.nan


def attention(score):
    cell = jax.eval_shape(lambda: seqjax.AttentionCell.init(KEY, make_cell("tanh", 5, 4), 2, 3, score=score))
    return randomized(cell, scale=0.7)


def looped(cell, states):
    """The outputs and the weights, in float64."""
    cell, states = jax.tree.map(np.float64, (cell, states))
    rnn, score = cell.cell, cell.score
    ys, weights = np.zeros((4, 5, 7)), np.zeros((4, 5, 4))
    for row, length in enumerate(LENGTHS):
        h, read, source = np.zeros(4), np.zeros(3), states[row, REAL[row]]
        for t in range(length):
            h = np.tanh(
                np.append(XS[row, t], read) @ rnn.input_weights + h @ rnn.recurrent_weights + rnn.bias
            )
            if hasattr(score, "vector"):
                scores = (
                    np.tanh(source @ score.key_weights + score.bias + h @ score.query_weights) @ score.vector
                )
            else:
                scores = source @ score.key_weights @ h / 2
            shares = softmax(scores) if len(source) else scores
            read = shares @ source
            ys[row, t], weights[row, t, REAL[row]] = np.append(h, read), shares
    return ys, weights


def scanned(cell, states):
    source = cell.source(states, mask=REAL)
    return seqjax.scan(cell.with_weights(), None, XS, lengths=LENGTHS, context=source)[1]


@pytest.mark.usefixtures("on_cpu")
@pytest.mark.parametrize("score", ["additive", "dot"])
def test_values_and_gradients_are_those_of_a_float64_loop_and_are_fused(score):
    operands, cotangent = (attention(score), STATES), noise(4, 5, 7)

    def with_gradient(operands):
        (ys, weights), pull_back = jax.vjp(scanned, *operands)
        return (ys, weights), pull_back((cotangent, jnp.zeros_like(weights)))

    def moved(by):
        return jax.tree.map(lambda a, d: np.float64(a) + by * np.float64(d), operands, direction)

    results, gradient = jax.jit(with_gradient)(operands)
    assert_close(results, looped(*operands))
    direction = randomized(operands, seed=1)
    ahead, behind = ((looped(*moved(by))[0] * cotangent).sum() for by in (1e-6, -1e-6))
    slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(direction)))
    np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-4)
    kernels, loops = kernels_and_loops(with_gradient, operands)
    assert (len(kernels), loops) == (2, 0)


@pytest.mark.usefixtures("on_cpu")
def test_it_passes_check_cell():
    cell = attention("additive")
    context = cell.source(STATES[1], mask=REAL[1])
    checked = seqjax.testing.check_cell(
        cell, context=context, implementations=["fused"], skip=["vmap", "jvp", "finite differences"]
    )
    assert checked == ["fused"]


def test_the_module_calls_steps_and_gives_weights_alike():
    model = seqjax.nn.Attention(make_cell("tanh", 5, 4), 2, 3, recurrent_dropout=0.5, rngs=nnx.Rngs(0))
    assert (model.in_features, model.out_features) == (2, 7)
    assert len(jax.tree.leaves(nnx.state(model, nnx.Param))) == 3 + 4
    ys, weights = looped(model.cells[0], STATES)
    given = {"context": model.source(STATES, mask=REAL), "lengths": LENGTHS}
    assert_close(model.weights(XS, **given), weights)
    assert not np.allclose(model(XS, **given), ys, atol=1e-3)
    model.eval()
    assert_close(model(XS, **given), ys)
    carry, _ = model.step(None, XS[:, 0], context=given["context"])
    assert_close(model.step(carry, XS[:, 1], context=given["context"])[1][:3], ys[:3, 1])


def test_it_wraps_a_cell_of_flax_whose_parameters_learn():
    rngs = nnx.Rngs(0)
    model = seqjax.nn.Attention(nnx.SimpleCell(5, 4, rngs=rngs), 2, 3, score="dot", rngs=rngs)

    def loss(model):
        return model(XS, lengths=LENGTHS, context=model.source(STATES, mask=REAL)).sum()

    gradients = jax.tree.leaves(nnx.jit(nnx.grad(loss))(model))
    assert len(gradients) == 3 + 1 and all(np.abs(each).min() > 0 for each in gradients)


def test_mistakes_are_named():
    cell, rnn = attention("dot"), make_cell("tanh", 5, 4)
    source = cell.source(STATES, mask=REAL)
    for message, mistake in {
        r"must take 3 \+ 3 features": lambda: seqjax.AttentionCell.init(KEY, rnn, 3, 3),
        "LearnedCarry": lambda: seqjax.AttentionCell.init(KEY, lambda h, x: (h, h), 2, 3),
        "score must be": lambda: seqjax.AttentionCell.init(KEY, rnn, 2, 3, score="cosine"),
        "cells.0.": lambda: seqjax.nn.Attention(seqjax.nn.Recurrent(rnn), 2, 3, rngs=nnx.Rngs(0)),
        "places, 3": lambda: cell.source(XS),
        "lengths must lie": lambda: cell.source(STATES, lengths=[5, 1, 1, 1]),
        "context=cell.source": lambda: seqjax.scan(cell, None, XS, context=STATES),
        "inner=h": lambda: seqjax.scan(cell, np.zeros((4, 4)), XS, context=source),
        "attention_size must be": lambda: seqjax.AttentionCell.init(KEY, rnn, 2, 3, attention_size=0),
        "own `source`": lambda: seqjax.scan(cell, None, XS, context=cell.source(STATES[0])),
        "inputs of 2 features": lambda: seqjax.scan(cell, None, STATES, context=source),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()
