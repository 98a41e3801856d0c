"""What every head shares: finding the real steps, keeping padding out, and averaging."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def masked_mean(
    values: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The mean of `values`, `[*batch, time, *features]`, over the real steps and all features.

    >>> float(masked_mean(jnp.array([[1.0, 2.0], [6.0, jnp.nan]]), lengths=jnp.array([2, 1])))
    3.0
    """
    values = widen(values)
    return mean_over(real_steps(values.shape, lengths, mask), lambda x: x, values)


def real_steps(shape: tuple[int, ...], lengths: ArrayLike | None, mask: ArrayLike | None) -> jax.Array:
    """Which steps of an array of `shape` are real: booleans that match its leading axes."""
    real = jnp.asarray(True)
    if mask is not None:
        real = jnp.asarray(mask)
        if real.shape != shape[: real.ndim]:
            raise ValueError(f"mask must be [*batch, time], the leading axes of {shape}, got {real.shape}.")
        require((real == 0) | (real == 1), real, "mask must hold only True and False, or 1 and 0")
        real = real != 0
    if lengths is not None:
        lengths = jnp.asarray(lengths)
        if (
            lengths.ndim >= len(shape)
            or lengths.shape != shape[: lengths.ndim]
            or lengths.dtype.kind not in "iu"
        ):
            raise ValueError(
                f"lengths must be integers, [*batch] for steps of shape {shape} = [*batch, time, ...], "
                f"got {lengths.dtype}{list(lengths.shape)}. Give one length for each sequence."
            )
        time = shape[lengths.ndim]
        require((lengths >= 0) & (lengths <= time), lengths, f"lengths must be in 0..{time}")
        within = jnp.arange(time)[(None,) * lengths.ndim] < lengths[..., None]
        rank = max(real.ndim, within.ndim)
        real = _expand(real, rank) & _expand(within, rank)
    return real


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
    if (
        not isinstance(valid, jax.core.Tracer)
        and not isinstance(values, jax.core.Tracer)
        and not np.all(valid)
    ):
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
