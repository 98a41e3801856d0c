"""Independent yes-or-no outputs at each step."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from seqjax.decode.tokens import check_temperature
from seqjax.heads.masking import map_over, mean_over, paired, real_values, require, widen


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
    return mean_over(real_values(targets, lengths, mask), loss, logits, targets)


def binary_accuracy(
    logits: ArrayLike, targets: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The fraction of real outputs where `logits > 0` agrees with `targets > 0.5`.

    >>> float(binary_accuracy(jnp.array([2.0, -1.0]), jnp.array([True, True])))
    0.5
    """

    def correct(logits: jax.Array, targets: jax.Array) -> jax.Array:
        return (1 - jnp.abs(_is_positive(logits) - (targets > 0.5))) * _one_if_probability(targets)

    logits, targets = paired(logits, targets)
    return mean_over(real_values(targets, lengths, mask), correct, logits, targets)


def bernoulli_predict(
    logits: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """1.0 where `logits > 0`, else 0.0, as at padding. A NaN stays one.

    >>> bernoulli_predict(jnp.array([2.0, -1.0, 9.0]), lengths=2).tolist()
    [1.0, 0.0, 0.0]
    """
    logits = widen(logits)
    return map_over(real_values(logits, lengths, mask), _is_positive, logits)


def bernoulli_sample(
    key: jax.Array,
    logits: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
) -> jax.Array:
    """1.0 with probability `sigmoid(logits / temperature)`, else 0.0: floats, ready to be the next input.

    >>> bernoulli_sample(jax.random.key(0), jnp.array([50.0, -50.0])).tolist()
    [1.0, 0.0]
    """
    check_temperature(temperature)
    logits = widen(logits)
    noise = jax.random.logistic(key, logits.shape, logits.dtype)
    return bernoulli_predict(logits + temperature * noise, lengths=lengths, mask=mask)


def _is_positive(logits: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(logits), jnp.nan, (logits > 0).astype(logits.dtype))


def _one_if_probability(targets: jax.Array) -> jax.Array:
    valid = (targets >= 0) & (targets <= 1)
    require(valid, targets, "Targets at steps that lengths or mask do not exclude must be from 0 to 1")
    return jnp.where(valid, 1, jnp.nan)
