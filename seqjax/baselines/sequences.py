"""How the latent-state models are told where a batch's sequences lie, and what was seen."""

from typing import TypedDict

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from seqjax.heads.masking import widen, zero_padding


class Sequences(TypedDict, total=False):
    """As in `seqjax.scan`."""

    lengths: ArrayLike | None
    mask: ArrayLike | None
    segment_ids: ArrayLike | None
    resets: ArrayLike | None


def all_of(given: Sequences) -> Sequences:
    """`given`, with None for what it leaves out."""
    if unknown := sorted(given.keys() - Sequences.__optional_keys__):
        raise TypeError(f"Sequences are marked by lengths, mask, segment_ids and resets, got {unknown[0]!r}.")
    return Sequences(lengths=None, mask=None, segment_ids=None, resets=None) | given


def as_vectors(ys: ArrayLike) -> Array:
    ys = widen(ys)
    if ys.ndim < 2:
        raise ValueError(f"Observations must be [*batch, time, features], got shape {ys.shape}. Add an axis.")
    return ys


def known_values(ys: Array, observed: ArrayLike | None) -> Array:
    """Booleans shaped like `ys`, `[*batch, time, features]`, from flags for steps or for features."""
    everything = jnp.ones_like(ys, bool)
    if observed is None:
        return everything
    observed = jnp.asarray(observed, bool)
    if observed.shape not in (ys.shape, ys.shape[:-1]):
        raise ValueError(
            f"observed must have a flag for each step, in shape {ys.shape[:-1]}, or for each feature, "
            f"got {observed.shape}. For missing values that are NaN, pass `~isnan(ys)`."
        )
    return zero_padding(everything, observed)
