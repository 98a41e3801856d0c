"""Independent yes-or-no outputs at each step."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from seqjax.heads.masking import mean_over, paired, real_steps, require


def binary_cross_entropy(
    logits: ArrayLike, targets: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """Nats an output: `-y log p - (1 - y) log(1 - p)` for `p = sigmoid(logits)`, averaged over features too.

    Both arrays are `[*batch, time, *features]`. A target outside 0..1 at a real step is an error or, when
    traced, makes the loss NaN.

    >>> round(float(binary_cross_entropy(jnp.zeros(3), jnp.array([1, 0, 9]), lengths=2)), 4)  # log 2
    0.6931
    """

    def loss(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets) * _one_if_probability(targets)

    logits, targets = paired(logits, targets)
    return mean_over(real_steps(targets, lengths, mask), loss, logits, targets)


def binary_accuracy(
    logits: ArrayLike, targets: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The fraction of real outputs where `logits > 0` agrees with `targets > 0.5`.

    >>> float(binary_accuracy(jnp.array([2.0, -1.0]), jnp.array([True, True])))
    0.5
    """

    def correct(logits: jax.Array, targets: jax.Array) -> jax.Array:
        hits = ((logits > 0) == (targets > 0.5)).astype(logits.dtype)
        return jnp.where(jnp.isnan(logits), jnp.nan, hits) * _one_if_probability(targets)

    logits, targets = paired(logits, targets)
    return mean_over(real_steps(targets, lengths, mask), correct, logits, targets)


def _one_if_probability(targets: jax.Array) -> jax.Array:
    valid = (targets >= 0) & (targets <= 1)
    require(valid, targets, "Targets at steps that lengths or mask do not exclude must be from 0 to 1")
    return jnp.where(valid, 1, jnp.nan)
