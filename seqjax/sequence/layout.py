"""Checks a batch of sequences, and reduces its axes, lengths, mask and segment ids to one form."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.engine.internals import is_tracer


class Marks(NamedTuple):
    """What happens at each step of each row, in one direction. Each is an array of flags, or None."""

    real: Any  # the step runs
    restarts: Any  # the carry starts afresh before it
    cuts: Any  # the carry keeps its value before it, but lets no gradient through


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """Where a batch's rows and real steps are. Inside the library a batch is `[rows, time, ...]`."""

    lengths: Any
    mask: Any
    segment_ids: Any
    batch_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    steps: int = dataclasses.field(metadata={"static": True})
    time_major: bool = dataclasses.field(metadata={"static": True})

    @property
    def batch_ndim(self) -> int:
        return len(self.batch_shape)

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else self.batch_ndim

    @property
    def rows(self) -> int:
        return math.prod(self.batch_shape)

    def to_rows(self, tree: Any) -> Any:
        """`[*batch, ...]` to `[rows, ...]`."""
        return jax.tree.map(lambda a: jnp.reshape(a, (self.rows, *a.shape[self.batch_ndim :])), tree)

    def from_rows(self, tree: Any) -> Any:
        return jax.tree.map(lambda a: a.reshape((*self.batch_shape, *a.shape[1:])), tree)

    def to_steps(self, tree: Any) -> Any:
        """The user's `[*batch, time, ...]` or `[time, *batch, ...]` to `[rows, time, ...]`."""
        if self.time_major:
            tree = jax.tree.map(lambda a: jnp.moveaxis(a, 0, self.batch_ndim), tree)
        return self.to_rows(tree)

    def from_steps(self, tree: Any) -> Any:
        tree = self.from_rows(tree)
        return jax.tree.map(lambda a: jnp.moveaxis(a, self.batch_ndim, 0), tree) if self.time_major else tree

    def real_steps(self) -> Array | None:
        """`[rows, time]`, True at steps that are neither padded nor masked. None if all are."""
        real = None if self.mask is None else self.to_steps(self.mask).astype(bool)
        if self.lengths is None:
            return real
        within = (
            jnp.arange(self.steps, dtype=jnp.int32)[None]
            < self.to_rows(self.lengths).astype(jnp.int32)[:, None]
        )
        return within if real is None else real & within

    def restarts(self, reverse: bool) -> Array:
        """`[rows, time]`, True at each real step with a change of segment since the last real step."""
        order = slice(None, None, -1 if reverse else 1)
        ids, real = self.to_steps(self.segment_ids)[:, order], self.real_steps()
        changes = ids != _delayed(ids, ids[:, :1])
        if real is None:
            return changes[:, order]
        segment = jnp.cumsum(changes, axis=1, dtype=jnp.int32)
        latest = jax.lax.cummax((segment + 1) * real[:, order].astype(jnp.int32) - 1, axis=1)
        previous = _delayed(latest, jnp.full_like(latest[:, :1], -1))
        return ((previous >= 0) & (previous != latest))[:, order]

    def marks(self, reverse: bool, window: int | None) -> Marks:
        """`[rows, time]` each. A cut follows every `window` real steps of a segment."""
        real, restarts = self.real_steps(), None if self.segment_ids is None else self.restarts(reverse)
        if window is None:
            return Marks(real, restarts, None)
        runs = jnp.ones((self.rows, self.steps), bool) if real is None else real
        before = jax.lax.cumsum(runs.astype(jnp.int32), 1, reverse) - 1
        if restarts is not None:
            before -= jax.lax.cummax(jnp.where(restarts, before, 0), 1, reverse)
        return Marks(real, restarts, runs & (before > 0) & (before % min(window, 2**31 - 1) == 0))


def _delayed(a: Array, first: Array) -> Array:
    return jnp.concatenate([first, a[:, :-1]], axis=1)


def find_layout(
    xs: Any,
    *,
    lengths: Any = None,
    mask: Any = None,
    segment_ids: Any = None,
    batch_ndim: int | None = None,
    feature_ndim: int | None = None,
    time_major: bool = False,
) -> Layout:
    """Works out the axes of `xs`, and checks everything that describes them."""
    leaves = jax.tree.leaves(xs)
    if not leaves or not all(getattr(leaf, "ndim", 0) for leaf in leaves):
        raise ValueError(
            "xs must be an array [*batch, time, *features] or a pytree of such arrays, "
            f"got {len(leaves)} leaves of which not all have a time axis. Convert a list with `jnp.asarray`."
        )
    lengths, mask, segment_ids = map(_as_array, (lengths, mask, segment_ids))
    if batch_ndim is None:
        batch_ndim = _infer_batch_ndim(leaves, lengths, [mask, segment_ids], feature_ndim)
    shapes = [leaf.shape for leaf in leaves]
    if not isinstance(batch_ndim, numbers.Integral) or not 0 <= batch_ndim < min(map(len, shapes)):
        raise ValueError(
            f"xs must have {batch_ndim!r} batch axes and a time axis, but has shapes {shapes}. The batch "
            "axes are `batch_ndim` many, or those of lengths [*batch], mask or segment_ids [*batch, time]."
        )
    leading = shapes[0][: batch_ndim + 1]
    if any(shape[: batch_ndim + 1] != leading for shape in shapes):
        raise ValueError(f"All leaves of xs must have the same batch and time axes, got shapes {shapes}.")
    batch_shape, steps = (leading[1:], leading[0]) if time_major else (leading[:-1], leading[-1])

    _check_array("lengths", lengths, batch_shape, "one integer for each sequence", "iu")
    _check_array("mask", mask, leading, "one boolean for each step", "biuf")
    _check_array("segment_ids", segment_ids, leading, "one integer for each step", "biu")
    if (values := _concrete(lengths)) is not None and (wrong := (values < 0) | (values > steps)).any():
        raise ValueError(
            f"lengths must lie between 0 and the {steps} steps of xs, got {values[wrong][0]}. "
            "Pad xs to the longest sequence, or clip the lengths."
        )
    values = None if mask is None or mask.dtype == bool else _concrete(mask)
    if values is not None and (wrong := (values != 0) & (values != 1)).any():
        raise ValueError(f"mask must be True or 1 at real steps, else False or 0, got {values[wrong][0]}.")
    if isinstance(segment_ids, np.ndarray) and segment_ids.itemsize > 4:  # JAX would drop their high bits
        segment_ids = np.unique(segment_ids, return_inverse=True)[1].reshape(leading).astype(np.int32)
    return Layout(lengths, mask, segment_ids, batch_shape, steps, bool(time_major))


def _as_array(value: Any) -> Any:
    if value is None or isinstance(value, jax.Array):
        return value
    return jnp.asarray(value) if any(map(is_tracer, jax.tree.leaves(value))) else np.asarray(value)


def _concrete(value: Any) -> np.ndarray | None:
    """The values of an array, if this process can see them."""
    if value is None or is_tracer(value) or not getattr(value, "is_fully_addressable", True):
        return None
    return np.asarray(value)


def _infer_batch_ndim(leaves: list[Any], lengths: Any, by_step: list[Any], feature_ndim: int | None) -> int:
    if lengths is not None:
        if feature_ndim is not None and not lengths.ndim and leaves[0].ndim > 1 + feature_ndim:
            raise ValueError(
                f"lengths must hold one integer for each sequence of xs {leaves[0].shape}, got a single one. "
                "Broadcast it to the batch axes, or pass `batch_ndim=0` if xs is one sequence."
            )
        return lengths.ndim
    for array in by_step:
        if array is not None:
            return max(array.ndim - 1, 0)
    if feature_ndim is not None:
        return max(leaves[0].ndim - 1 - feature_ndim, 0)
    ranks = {leaf.ndim for leaf in leaves if jnp.issubdtype(leaf.dtype, jnp.inexact)}
    if len(ranks) != 1:
        found = ", ".join(f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves)
        raise ValueError(
            f"The batch axes of xs ({found}) are ambiguous: only floating inputs of one rank are taken "
            "to have one feature axis. Pass `batch_ndim`, `lengths` or `mask`."
        )
    return max(ranks.pop() - 2, 0)


def _check_array(name: str, array: Any, shape: tuple[int, ...], meaning: str, kinds: str) -> None:
    if array is None:
        return
    kind = "f" if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype.kind
    if array.shape != shape or (kind not in kinds and array.size):
        raise ValueError(
            f"{name} must hold {meaning} of xs, in shape {shape}; got {array.dtype} of shape {array.shape}. "
            "Check its type, and that xs is [*batch, time, *features] (or pass time_major=True)."
        )
