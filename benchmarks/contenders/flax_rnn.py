"""`nnx.RNN` over each of Flax's cells."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.contenders.job import jax_job

KINDS = {"LSTM": [nnx.OptimizedLSTMCell, nnx.LSTMCell], "GRU": [nnx.GRUCell]}


def converted(kind, cell):
    """A Flax cell with the weights of ours. The gates are in the same order."""
    flax_cell = nnx.eval_shape(lambda: kind(cell.input_size, cell.hidden_size, rngs=nnx.Rngs(0)))
    names = (
        [("ii", "hi"), ("if_", "hf"), ("ig", "hg"), ("io", "ho")]
        if kind is nnx.LSTMCell
        else [("dense_i", "dense_h")]
    )
    parts = (np.split(a, len(names), -1) for a in (cell.input_weights, cell.recurrent_weights, cell.bias))
    for pair, *kernels, bias in zip(names, *parts, strict=True):
        for name, kernel in zip(pair, kernels, strict=True):
            linear = getattr(flax_cell, name)
            linear.kernel = nnx.Param(jnp.asarray(kernel))
            if linear.use_bias:
                linear.bias = nnx.Param(jnp.asarray(bias))
    return flax_cell


def apply(layers, xs, lengths=None):
    for cells in layers:
        rnns = [
            nnx.RNN(cell, time_major=True, reverse=bool(i), keep_order=True) for i, cell in enumerate(cells)
        ]
        xs = jnp.concatenate([rnn(xs, seq_lengths=lengths) for rnn in rnns], -1)
    return xs


def jobs(problem, training):
    if not problem.case.padding.keys() <= {"lengths"}:
        return {}
    return {
        kind.__name__: jax_job(
            apply,
            [[converted(kind, cell) for cell in cells] for cells in problem.cells],
            problem,
            training,
            time_major=True,
        )
        for kind in KINDS.get(problem.case.cell, [])
    }
