"""Dropout on activations."""

from typing import Any

import jax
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

    def __call__(self, x: Any, *, deterministic: bool | None = None) -> Any:  # type: ignore[override]
        is_off = self.deterministic if deterministic is None else deterministic
        return x if is_off or not self.rate else jax.tree.map(self._drop, x)

    def _drop(self, x: Array) -> Array:
        return jnp.where(coin_flips(self.rngs(), self.rate, x.shape), 0, x / (1 - self.rate))
