"""What the tests of `seqjax.interop` share: one ragged batch, and ways to run and compare models."""

import json

import jax
import numpy as np
from flax import nnx
from support import noise, randomized

import seqjax

INPUTS, HIDDEN = 3, 4
LENGTHS = np.array([5, 1, 3, 5, 2, 4], np.int32)
X = noise(len(LENGTHS), 5, INPUTS)
REAL = np.arange(5) < LENGTHS[:, None]


def run(model, x=X, lengths=LENGTHS, **options):
    """The final carry and the outputs, by the implementation that defines them and compiles fastest."""
    model = nnx.clone(model)
    model.implementation = "scan"
    return nnx.jit(lambda model: model(x, lengths=lengths, return_carry=True, **options))(model)


def random_model(kind, hidden=HIDDEN, **options):
    """One of `seqjax.nn`'s models, in which no parameter is zero."""
    model = nnx.eval_shape(lambda: getattr(seqjax.nn, kind)(INPUTS, hidden, rngs=nnx.Rngs(0), **options))
    return randomize(model)


def randomize(module):
    shapes = nnx.state(module, nnx.Param)
    values = jax.tree.map(lambda a, like: a.astype(like.dtype), randomized(shapes, scale=0.5), shapes)
    nnx.update(module, jax.device_put(values))
    return module


def assert_same(model, other):
    """The same cells, options and parameters, bit for bit."""
    assert jax.tree.structure(model.cells) == jax.tree.structure(other.cells)
    assert model.merge == other.merge
    for a, b in zip(jax.tree.leaves(model.cells), jax.tree.leaves(other.cells), strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def assert_loads_again(model, folder):
    seqjax.train.save_model(folder / "model.npz", model, model.settings)
    loaded = seqjax.train.load_model(folder / "model.npz", seqjax.interop.Converted)
    assert_same(loaded, model)
    assert json.dumps(loaded.settings) == json.dumps(model.settings)
