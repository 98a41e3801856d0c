"""Real-valued outputs at each step."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from seqjax.heads.masking import mean_over, paired, real_steps


def squared_error(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> jax.Array:
    """The mean of `(predictions - targets) ** 2` over real steps and features: `[*batch, time, *features]`.

    >>> float(squared_error(jnp.array([1.0, 3.0, 0.0]), jnp.array([0.0, 0.0, jnp.nan]), lengths=2))
    5.0
    """
    predictions, targets = paired(predictions, targets)
    real = real_steps(targets, lengths, mask)
    return mean_over(real, lambda x, y: jnp.square(x - y), predictions, targets)
