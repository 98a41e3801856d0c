"""Weight noise (Graves 2011): a regulariser that suits small recurrent networks."""

from typing import Any

import jax
import jax.numpy as jnp


def add_weight_noise(key: jax.Array, params: Any, deviation: float) -> Any:
    """`W + deviation * N(0, 1)` for each inexact leaf with two or more axes. Biases stay as they are.

    Take the gradient at the noisy weights and apply it to the clean ones, as `fit(weight_noise=)` does.

    >>> noisy = add_weight_noise(jax.random.key(0), {"w": jnp.zeros((200, 200)), "b": jnp.zeros(3)}, 0.5)
    >>> round(float(noisy["w"].std()), 1), noisy["b"].tolist()
    (0.5, [0.0, 0.0, 0.0])
    """

    def perturb(leaf: jax.Array, key: jax.Array) -> jax.Array:
        if jnp.ndim(leaf) < 2 or not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf
        return leaf + deviation * jax.random.normal(key, leaf.shape, leaf.dtype)

    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, map(perturb, leaves, jax.random.split(key, len(leaves))))
