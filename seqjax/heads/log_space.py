"""Sums of probabilities that are held as logarithms, for the steps of a recursion.

Each sum needs a finite term, which `NEVER` provides. So these skip JAX's handling of infinities, and a step
does less work. The weights in their gradients sum to one however large the logarithms grow.
"""

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.heads.masking import NEVER


def at_least_never(log_p: Array) -> Array:
    """`NEVER` in place of -inf. A NaN stays."""
    return jnp.where(log_p < NEVER, NEVER, log_p)


def log_add(a: Array, b: Array) -> Array:
    """`log(exp(a) + exp(b))`."""
    a_is_larger = a > b
    larger, smaller = jnp.where(a_is_larger, a, b), jnp.where(a_is_larger, b, a)
    return larger + jnp.log1p(jnp.exp(smaller - larger))


def log_sum(terms: Array, axis: int = 0) -> Array:
    """`log(exp(terms).sum(axis))`."""
    largest = jax.lax.stop_gradient(terms).max(axis, keepdims=True)
    return largest.squeeze(axis) + jnp.log(jnp.exp(terms - largest).sum(axis))
