"""What every head shares: finding the real steps, keeping padding out, and averaging."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.engine.internals import is_tracer
from seqjax.sequence.layout import find_layout


def masked_mean(
    values: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The mean of `values`, `[*batch, time, *features]`, over the real steps and all features.

    >>> float(masked_mean(jnp.array([[1.0, 2.0], [6.0, jnp.nan]]), lengths=jnp.array([2, 1])))
    3.0
    """
    values = widen(values)
    return mean_over(real_steps(values, lengths, mask), lambda x: x, values)


def real_steps(values: jax.Array, lengths: ArrayLike | None, mask: ArrayLike | None) -> jax.Array:
    """Which steps of `values` are real: booleans that match its leading axes."""
    if lengths is None and mask is None:
        return jnp.asarray(True)
    layout = find_layout(values, lengths=lengths, mask=mask)
    return layout.from_steps(layout.real_steps())


def mean_over(real: jax.Array, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """The mean of a step-wise `function(*arrays)` over the `real` steps.

    Padding is zeroed on the way in as well as on the way out: a NaN that merely has no weight in the
    result would still turn the gradient into NaN.
    """
    values = function(*(_zero_padding(array, real) for array in arrays))
    count = jnp.broadcast_to(_expand(real, values.ndim), values.shape).sum(dtype=values.dtype)
    return _zero_padding(values, real).sum() / jnp.maximum(count, 1)


def require(valid: jax.Array, values: jax.Array, rule: str) -> None:
    """Raise unless all `values` are `valid`. Traced values cannot be looked at, and pass."""
    if not (is_tracer(valid) or is_tracer(values) or np.all(valid)):
        raise ValueError(f"{rule}, got {np.asarray(values)[~np.asarray(valid)][0]}.")


def paired(predictions: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Both as floating arrays of one shape. Broadcasting them would give a plausible but wrong loss."""
    predictions, targets = widen(predictions), widen(targets)
    if predictions.shape != targets.shape:
        raise ValueError(
            f"Predictions and targets must have one shape, got {predictions.shape} and {targets.shape}. "
            "Add or squeeze the last axis of one."
        )
    return predictions, targets


def widen(values: ArrayLike) -> jax.Array:
    """As at least float32, in which a sum over many steps stays accurate."""
    values = jnp.asarray(values)
    return values if values.dtype == jnp.float64 else values.astype(jnp.float32)


def _zero_padding(values: jax.Array, real: jax.Array) -> jax.Array:
    return jnp.where(_expand(real, values.ndim), values, jnp.zeros((), values.dtype))


def _expand(real: jax.Array, rank: int) -> jax.Array:
    return real.reshape(real.shape + (1,) * (rank - real.ndim))
