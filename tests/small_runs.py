"""Small models and data for the tests of `fit`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from seqjax.train import fit


class Holder(nnx.Module):
    """Has the given parameters and nothing else."""

    def __init__(self, **values):
        for name, value in values.items():
            setattr(self, name, nnx.Param(value))


class Noisy(nnx.Module):
    """Has each kind of state: parameters, batch statistics and a random stream."""

    def __init__(self, features=4, dtype=jnp.float32):
        rngs = nnx.Rngs(0)
        self.linear = nnx.Linear(3, features, param_dtype=dtype, rngs=rngs)
        self.norm = nnx.BatchNorm(features, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(self.linear(x))).sum(-1)


def loss_fn(model, x):
    return ((model(x) - 5 * x[:, 0]) ** 2).mean()


def batches(epoch):
    return list(np.random.default_rng(epoch).normal(size=(12, 8, 3)).astype(np.float32))


def learned(model):
    return jax.tree.map(np.array, nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState))))


def train(model, data=batches, **options):
    return fit(
        model, loss_fn, data, **{"optimizer": optax.sgd(0.1, momentum=0.5), "progress": False} | options
    )
