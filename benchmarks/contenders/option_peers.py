"""The peers that have one of the cells or options of `benchmarks.option_cases`."""

import importlib
import importlib.util
import warnings

import jax
import numpy as np
from flax import linen

from benchmarks.contenders.job import jax_job
from benchmarks.option_cases import RATE

# These cannot be checked against seqjax: they draw their own masks, or have other equations.
UNLIKE = {("input-dropout", "Keras"), ("recurrent-dropout", "Keras"), ("mgu", "Flax")}


def pytorch_projection(problem, training):
    import torch

    from benchmarks.contenders import pytorch

    warnings.filterwarnings("ignore", "LSTM with projections")  # it says that oneDNN has none
    (cell,), module = problem.cells, torch.nn.Module()
    module.rnn = torch.nn.LSTM(cell.input_size, cell.hidden_size, proj_size=cell.output_size)
    module.forward = lambda x, padding: module.rnn(x)[0]
    arrays = cell.input_weights, cell.recurrent_weights, cell.bias, 0 * cell.bias, cell.projection
    module.rnn.load_state_dict(
        {k: torch.tensor(a.T) for k, a in zip(module.rnn.state_dict(), arrays, strict=True)}
    )
    return pytorch.job(module, problem, training)


def keras_layer(kind, **options):
    def job(problem, training):
        keras = importlib.import_module("benchmarks.contenders.keras_rnn").keras
        layer = getattr(keras.layers, kind)(problem.case.hidden, return_sequences=True, **options)
        layer.build(problem.x.shape)

        def apply(weights, xs):
            seeds = jax.lax.optimization_barrier([v.value for v in layer.non_trainable_variables])
            return layer.stateless_call(weights, seeds, xs, training=True)[0]

        return jax_job(apply, jax.tree.leaves(problem.cells), problem, training)

    return job


def flax_job(cell, weights, problem, training):
    rnn = linen.RNN(cell, time_major=True)
    return jax_job(
        lambda w, xs: rnn.apply({"params": {"cell": w}}, xs), weights, problem, training, time_major=True
    )


def flax_mgu(problem, training):
    cell, x = linen.MGUCell(problem.case.hidden), problem.x[:, 0]
    weights = cell.init(jax.random.key(0), cell.initialize_carry(jax.random.key(0), x.shape), x)["params"]
    return flax_job(cell, weights, problem, training)


def flax_conv_lstm(problem, training):
    """Its gates are i, g, f, o, and it adds one to f."""

    def reordered(a, forget=0):
        i, f, g, o = np.split(a, 4, -1)
        return np.concatenate([i, g, f - forget, o], -1)

    (cell,) = problem.cells
    weights = {
        "ih": {"kernel": reordered(cell.input_weights), "bias": reordered(cell.bias, forget=1)},
        "hh": {"kernel": reordered(cell.recurrent_weights), "bias": 0 * cell.bias},
    }
    return flax_job(linen.ConvLSTMCell(cell.hidden_size, (3, 3)), weights, problem, training)


PACKAGES = {"PyTorch": "torch", "Keras": "keras", "Flax": "flax"}
PEERS = {
    "projection": {"PyTorch": pytorch_projection},
    "activations": {"Keras": keras_layer("LSTM", activation="softsign", recurrent_activation="hard_sigmoid")},
    "mgu": {"Flax": flax_mgu},
    "conv-lstm": {"Keras": keras_layer("ConvLSTM2D", kernel_size=3, padding="same"), "Flax": flax_conv_lstm},
    "input-dropout": {"Keras": keras_layer("LSTM", dropout=RATE)},
    "recurrent-dropout": {"Keras": keras_layer("LSTM", recurrent_dropout=RATE)},
}


def jobs(problem, training):
    peers = PEERS.get(problem.case.cell, {})
    return {
        name: job(problem, training)
        for name, job in peers.items()
        if importlib.util.find_spec(PACKAGES[name])
    }
