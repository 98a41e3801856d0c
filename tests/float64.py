"""Gradients of a NumPy function, as an oracle that shares no code with JAX's."""

import jax
import numpy as np

STEP = 1e-30


def in_float64(tree):
    return jax.tree.map(lambda a: np.array(a, np.float64), tree)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gradient(function, *args):
    """The gradient of a scalar in every leaf of `args`, by the complex step: Im f(x + ih) / h.

    Nothing is subtracted, so it is exact to float64. `function` must branch on real parts only.
    """
    args = jax.tree.map(lambda a: np.array(a, np.complex128), args)
    gradients = []
    for leaf in jax.tree.leaves(args):
        gradients.append(np.zeros(leaf.shape))
        for index in np.ndindex(leaf.shape):
            leaf[index] += STEP * 1j
            gradients[-1][index] = function(*args).imag / STEP
            leaf[index] -= STEP * 1j
    return gradients
