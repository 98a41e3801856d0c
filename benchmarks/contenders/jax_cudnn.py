"""`jax.experimental.rnn`, JAX's own binding of cuDNN's LSTM."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import rnn

from benchmarks.contenders.job import jax_job
from seqjax.interop.layouts import weights_for


def jobs(problem, training):
    case = problem.case
    if case.cell != "LSTM" or not case.padding.keys() <= {"lengths"} or jax.default_backend() != "gpu":
        return {}
    arrays = [weights_for("PyTorch", cell) for cells in problem.cells for cell in cells]
    matrices = [a.T.ravel() for each in arrays for a in each[:2]]
    weights = np.concatenate(matrices + [bias for each in arrays for bias in each[2:]])

    def apply(weights, x, lengths=None):
        lengths = jnp.full(case.rows, case.steps) if lengths is None else lengths
        zeros = jnp.zeros((case.layers * case.directions, case.rows, case.hidden))
        sizes = case.inputs, case.hidden, case.layers
        return rnn.lstm(x, zeros, zeros, weights, lengths.astype(jnp.int32), *sizes, 0.0, case.bidirectional)[
            0
        ]

    return {"": jax_job(apply, weights, problem, training)}
