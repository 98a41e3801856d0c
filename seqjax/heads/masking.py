"""What every head shares: finding the real steps, keeping padding out, and averaging."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from seqjax.engine.internals import is_tracer
from seqjax.sequence.layout import Layout, find_layout

NEVER = -1e30  # stands for log 0 in recursions, where -inf would make the gradient NaN


def masked_mean(
    values: ArrayLike, *, lengths: ArrayLike | None = None, mask: ArrayLike | None = None
) -> jax.Array:
    """The mean of `values`, `[*batch, time, *features]`, over the real steps and all features.

    >>> float(masked_mean(jnp.array([[1.0, 2.0], [6.0, jnp.nan]]), lengths=jnp.array([2, 1])))
    3.0
    """
    values = widen(values, allow_complex=True)
    return mean_over(real_values(values, lengths, mask), lambda x: x, values)


def real_steps(values: jax.Array, lengths: ArrayLike | None, mask: ArrayLike | None) -> jax.Array:
    """What is real in `values`: booleans that match its leading axes.

    Time is the axis after those of `lengths`. A mask may go on into the features, to mark missing targets.
    """
    real = jnp.asarray(True)
    if lengths is not None:
        real = _flags(find_layout(values, lengths=lengths, batch_ndim=_rank(lengths)))
    if mask is not None:
        mask_rank = max(_rank(mask), real.ndim, 1)
        real = _expand(real, mask_rank) & _flags(find_layout(values, mask=mask, batch_ndim=mask_rank - 1))
    return real


def real_values(values: jax.Array, lengths: ArrayLike | None, mask: ArrayLike | None) -> jax.Array:
    """`real_steps` of `[*batch, time, *features]`, whose first axis may be either batch or time."""
    if lengths is not None and _rank(lengths) == 0 and values.ndim > 1:
        raise ValueError(
            f"lengths must hold one integer for each sequence of shape {values.shape}, got a single one, "
            "which does not say whether the first axis is batch or time. For a batch, give a length for "
            "each row. For one sequence, pass `mask=jnp.arange(time) < length` instead."
        )
    return real_steps(values, lengths, mask)


def real_vectors(vectors: jax.Array, lengths: ArrayLike | None, mask: ArrayLike | None) -> jax.Array:
    """`real_steps` of `[*batch, time, width]`, where a single length would count rows as steps."""
    if lengths is not None and _rank(lengths) == 0 and vectors.ndim > 2:
        raise ValueError(
            f"lengths must hold one integer for each sequence, in shape {vectors.shape[:-2]}; "
            "got a single one. Broadcast it to the batch axes."
        )
    return real_steps(vectors[..., 0], lengths, mask)


def real_features(vectors: jax.Array, lengths: ArrayLike | None, mask: ArrayLike | None) -> jax.Array:
    """`real_vectors`, or booleans shaped like `vectors` if the mask has one for each feature."""
    if mask is None or _rank(mask) < vectors.ndim:
        return real_vectors(vectors, lengths, mask)
    return _expand(real_vectors(vectors, lengths, None), vectors.ndim) & real_steps(vectors, None, mask)


def layout_of(
    logits: jax.Array, lengths: Any, mask: Any = None, segment_ids: Any = None, resets: Any = None
) -> Layout:
    """The layout of `[*batch, time, classes]`, for heads in which steps depend on each other."""
    if logits.ndim < 2:
        raise ValueError(f"Expected logits [*batch, time, classes], got shape {logits.shape}.")
    mask = jnp.ones_like(logits, bool).all(-1) if mask is None else mask  # sharded like the logits
    return find_layout(
        logits, lengths=lengths, mask=mask, segment_ids=segment_ids, resets=resets, batch_ndim=logits.ndim - 2
    )


def steps_of(logits: jax.Array, lengths: Any) -> jax.Array:
    """`[*batch, time]`, True at the real steps of `[*batch, time, classes]`."""
    return _flags(layout_of(logits, lengths))


def map_over(real: jax.Array, function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
    """A step-wise `function(*arrays)` at the `real` steps, and zero at the others.

    Padding is zeroed on the way in as well as on the way out: a NaN that merely has no weight in the
    result would still turn the gradient into NaN.
    """
    return zero_padding(function(*jax.tree.map(lambda array: zero_padding(array, real), arrays)), real)


def mean_over(real: jax.Array, function: Callable[..., jax.Array], *arrays: Any) -> jax.Array:
    """The mean of a step-wise `function(*arrays)` over the `real` steps."""
    values = map_over(real, function, *arrays)
    count = jnp.broadcast_to(_expand(real, values.ndim), values.shape).sum(dtype=values.real.dtype)
    return values.sum() / jnp.maximum(count, 1)


def require(valid: jax.Array, values: jax.Array, rule: str) -> None:
    """Raise unless all `values` are `valid`. Traced values cannot be looked at, and pass."""
    if not (is_tracer(valid) or is_tracer(values) or np.all(valid)):
        raise ValueError(f"{rule}, got {np.asarray(values)[~np.asarray(valid)][0]}.")


def one_if_class(labels: jax.Array, classes: int) -> jax.Array:
    """1, or for a non-class an error or, when traced, NaN. As a factor, that reaches the gradient too."""
    valid = (labels >= 0) & (labels < classes)
    require(valid, labels, f"Labels at steps that lengths or mask do not exclude must be in 0..{classes - 1}")
    return jnp.where(valid, 1, jnp.nan)


def step_labels(logits: jax.Array, labels: ArrayLike) -> jax.Array:
    """`labels` as signed integers, one for each step of `logits`."""
    labels = jnp.asarray(labels)
    if logits.ndim == 0 or labels.shape != logits.shape[:-1] or labels.dtype.kind not in "iu":
        raise ValueError(
            f"labels must be integers of shape {logits.shape[:-1]} for logits of shape {logits.shape}, "
            f"got {labels.dtype}{list(labels.shape)}. Give class numbers, not one-hot vectors."
        )
    return labels.astype(int)


def restore_never(log_p: jax.Array) -> jax.Array:
    """-inf, without a gradient, wherever `NEVER` went into a log probability."""
    return jnp.where(log_p < NEVER / 2, -jnp.inf, log_p)


def paired(
    predictions: ArrayLike, targets: ArrayLike, *, allow_complex: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Both as floating arrays of one shape. Broadcasting them would give a plausible but wrong loss."""
    predictions, targets = (widen(array, allow_complex=allow_complex) for array in (predictions, targets))
    if predictions.shape != targets.shape:
        raise ValueError(
            f"Predictions and targets must have one shape, got {predictions.shape} and {targets.shape}. "
            "Add or squeeze the last axis of one."
        )
    return predictions, targets


def widen(values: ArrayLike, *, allow_complex: bool = False) -> jax.Array:
    """As at least float32, in which a sum over many steps stays accurate."""
    values = jnp.asarray(values)
    if not jnp.iscomplexobj(values):
        return values if values.dtype == jnp.float64 else values.astype(jnp.float32)
    if not allow_complex:
        raise ValueError(
            f"This distribution is over real numbers, got {values.dtype}{list(values.shape)}. "
            "Take `.real`, or give the real and imaginary parts as features."
        )
    return values


def zero_padding(values: jax.Array, real: jax.Array) -> jax.Array:
    return jnp.where(_expand(real, values.ndim), values, jnp.zeros((), values.dtype))


def _flags(layout: Layout) -> jax.Array:
    return layout.from_steps(layout.real_steps())


def _rank(array: ArrayLike) -> int:
    """Also of a list that holds tracers, which NumPy cannot convert."""
    return jnp.asarray(array).ndim if isinstance(array, list | tuple) else np.ndim(array)


def _expand(real: jax.Array, rank: int) -> jax.Array:
    return real.reshape(real.shape + (1,) * (rank - real.ndim))
