"""The parameters as the optimiser sees them: only those that have a gradient, and at least in float32.

In bfloat16, 1 + 0.001 is 1. So updates go to float32 master weights, from which the model's are rounded.
"""

import jax
import jax.numpy as jnp
from flax import nnx


def is_inexact(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.inexact)


def widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.float32 if array.dtype.itemsize < 4 else array.dtype)


def split_params(params: nnx.State) -> tuple[nnx.State, nnx.State]:
    """The master weights, and the other parameters. Each tree has None where the other has a leaf."""
    masters = jax.tree.map(lambda leaf: widened(leaf) if _is_trained(leaf) else None, params)
    fixed = jax.tree.map(lambda leaf: None if _is_trained(leaf) else leaf, params)
    return masters, fixed


def join_params(types: nnx.State, masters: nnx.State, fixed: nnx.State) -> nnx.State:
    """Undoes `split_params`, given the shapes and `types` of the model's parameters."""

    def join(like: jax.ShapeDtypeStruct, master: jax.Array, fixed: jax.Array) -> jax.Array:
        return master.astype(like.dtype) if _is_trained(like) else fixed

    return jax.tree.map(join, types, masters, fixed)


def _is_trained(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    """Integers, booleans and keys have no gradient, and some optimisers fail on an empty array."""
    return is_inexact(leaf) and leaf.size > 0
