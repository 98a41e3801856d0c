"""Dropout on activations."""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from seqjax.cells.dropout import check_rate, coin_flips


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with the cheaper mask of `seqjax.coin_flips`. `model.eval()` turns it off.

    Example:
        >>> jnp.unique(Dropout(0.5, rngs=nnx.Rngs(0))(jnp.ones((4, 8)))).tolist()
        [0.0, 2.0]
    """

    def __init__(self, rate: float, *, rngs: nnx.Rngs) -> None:
        check_rate("rate", rate)
        super().__init__(rate, rngs=rngs)

    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        if self.deterministic or not self.rate:
            return x
        return jnp.where(coin_flips(self.rngs(), self.rate, x.shape), 0, x / (1 - self.rate))
