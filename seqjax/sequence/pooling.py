"""One vector for each sequence, for tasks with one label a sequence."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine.reference import first_flagged, where
from seqjax.sequence.layout import Layout, find_layout
from seqjax.sequence.types import Integers

MODES = ("final", "mean", "max")


def pool(
    ys: Array,
    mode: str = "mean",
    *,
    lengths: Integers = None,
    mask: Integers = None,
    bidirectional: bool | None = None,
    batch_ndim: int | None = None,
    time_major: bool = False,
) -> Array:
    """Summarises outputs `[*batch, time, *features]` over their real steps, as `[*batch, *features]`.

    Args:
        mode: "mean", "max", or "final" for each direction's last state. An empty sequence gives zeros.
        bidirectional: whether `ys` are two directions concatenated. "final" needs to be told, because the
            backward half ends at the first step. The other arguments are those of `scan`.

    Example:
        >>> ys = jnp.array([[[1.0, 6], [3, 5], [6, 3], [9, 9]]])
        >>> pool(ys, "final", lengths=[3], bidirectional=True).tolist()
        [[6.0, 6.0]]
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {list(MODES)}, got {mode!r}.")
    if mode == "final" and bidirectional is None:
        raise ValueError(
            "Pooling final states needs `bidirectional=True` or `False`: "
            "a backward direction ends at the first step, not at the last."
        )
    layout = find_layout(ys, lengths=lengths, mask=mask, batch_ndim=batch_ndim, time_major=time_major)
    if batch_ndim is None and layout.batch_ndim == 0 and ys.ndim > 2:
        raise ValueError(
            f"lengths must hold one integer for each sequence of ys {ys.shape}, and mask one boolean for "
            "each step, but they have no batch axis. Broadcast them to the batch axes, or pass "
            "`batch_ndim=0` if ys is one sequence."
        )
    if mode == "final" and bidirectional and (ys.ndim == layout.batch_ndim + 1 or ys.shape[-1] % 2):
        raise ValueError(
            f"Two concatenated directions have an even number of features, got shape {ys.shape}."
        )
    return _pool(ys, layout, mode, bool(bidirectional))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _pool(ys: Array, layout: Layout, mode: str, bidirectional: bool) -> Array:
    ys, real = layout.to_steps(ys), layout.real_steps()
    real = jnp.ones(ys.shape[:2], bool) if real is None else real
    if mode == "final" and bidirectional:
        forward, backward = jnp.split(ys, 2, axis=-1)
        pooled = jnp.concatenate(
            [first_flagged(real, forward, reverse=True), first_flagged(real, backward)], -1
        )
    elif mode == "final":
        pooled = first_flagged(real, ys, reverse=True)
    else:
        flags = jnp.expand_dims(real, range(2, ys.ndim))
        if mode == "mean":
            is_wide = jnp.issubdtype(ys.dtype, jnp.inexact) and ys.dtype.itemsize > 4
            sums = jnp.sum(ys, 1, where=flags, dtype=ys.dtype if is_wide else jnp.float32)
            pooled = sums / jnp.maximum(flags.sum(1), 1).astype(sums.dtype)
        else:
            lowest = _lowest(ys.dtype)
            pooled = jnp.max(ys, 1, where=flags, initial=lowest)
            pooled = where(real.any(1), pooled, jnp.zeros_like(pooled))
    return layout.from_rows(pooled)


def _lowest(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return -jnp.inf
    return False if dtype == jnp.bool_ else jnp.iinfo(dtype).min
