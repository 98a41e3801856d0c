"""Keras on its JAX back end."""

import importlib
import os
import warnings

import jax.numpy as jnp
import numpy as np

from benchmarks.cases import STANDARD
from benchmarks.contenders.job import jax_job
from seqjax.interop.layouts import weights_for

os.environ["KERAS_BACKEND"] = "jax"
warnings.filterwarnings("ignore", ".*will therefore destroy the mask")  # every layer is passed the mask
keras = importlib.import_module("keras")


def layer_of(case, cells):
    layer, weights = getattr(keras.layers, case.cell)(case.hidden, return_sequences=True), []
    layer = keras.layers.Bidirectional(layer) if case.bidirectional else layer
    layer.build((case.rows, case.steps, cells[0].input_size))
    for cell in cells:
        w, u, *biases = weights_for("Keras", cell)
        weights += [w, u, biases[0] if case.cell == "LSTM" else np.stack(biases)]
    return layer, weights


def jobs(problem, training):
    case = problem.case
    if case.cell not in STANDARD or case.segment_ids is not None:
        return {}
    layers, weights = zip(*(layer_of(case, cells) for cells in problem.cells), strict=True)

    def apply(weights, xs, lengths=None, mask=None):
        mask = mask if lengths is None else jnp.arange(case.steps) < lengths[:, None]
        for layer, values in zip(layers, weights, strict=True):
            xs, _ = layer.stateless_call(
                values, [v.value for v in layer.non_trainable_variables], xs, mask=mask
            )
        return xs

    return {"": jax_job(apply, weights, problem, training)}
