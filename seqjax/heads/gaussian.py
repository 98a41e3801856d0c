"""Real-valued outputs at each step."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.heads.masking import mean_over, paired, real_values


def squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The mean of `|predictions - targets| ** 2` over real steps and features: `[*batch, time, *features]`.

    A `mask` shaped like the targets, such as `~isnan(targets)`, leaves out the missing ones.

    >>> float(squared_error(jnp.array([1.0, 3.0, 0.0]), jnp.array([0.0, 0.0, jnp.nan]), lengths=2))
    5.0
    """

    def loss(predictions: jax.Array, targets: jax.Array) -> jax.Array:
        error = predictions - targets
        return jnp.real(error * jnp.conj(error))

    predictions, targets = paired(predictions, targets, allow_complex=True)
    return mean_over(real_values(targets, lengths, mask), loss, predictions, targets)
