"""Checks a batch of sequences, and reduces its axes, padding and boundaries to one form."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from seqjax.cells.base import STATIC
from seqjax.engine.internals import is_tracer
from seqjax.sequence.types import Integers, PyTree

AnyArray = Array | np.ndarray
DESCRIPTIONS = "lengths", "mask", "segment_ids", "resets"


class Marks(NamedTuple):
    """What happens to the carry before each step, in one direction. Each is an array of flags, or None."""

    restart: Array | None  # it starts afresh
    cut: Array | None  # it keeps its value, but lets no gradient through


@jax.tree_util.register_dataclass
@dataclasses.dataclass(slots=True)  # every call makes one, and a frozen one takes a microsecond
class Layout:
    """Where a batch's rows, real steps and boundaries are. Inside the library it is `[rows, time, ...]`."""

    lengths: PyTree
    mask: PyTree
    segment_ids: PyTree
    resets: PyTree
    batch_shape: tuple[int, ...] = dataclasses.field(metadata=STATIC)
    steps: int = dataclasses.field(metadata=STATIC)
    time_major: bool = dataclasses.field(metadata=STATIC)

    @property
    def batch_ndim(self) -> int:
        return len(self.batch_shape)

    @property
    def time_axis(self) -> int:
        return 0 if self.time_major else self.batch_ndim

    @property
    def rows(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def descriptions(self) -> list[str]:
        """The names of the arrays that were given."""
        return [name for name in DESCRIPTIONS if getattr(self, name) is not None]

    @property
    def has_boundaries(self) -> bool:
        """Whether a row may hold more than one sequence."""
        return self.segment_ids is not None or self.resets is not None

    def to_rows(self, tree: PyTree) -> PyTree:
        """`[*batch, ...]` to `[rows, ...]`."""
        return jax.tree.map(lambda a: jnp.reshape(a, (self.rows, *np.shape(a)[self.batch_ndim :])), tree)

    def from_rows(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda a: a.reshape((*self.batch_shape, *a.shape[1:])), tree)

    def to_steps(self, tree: PyTree) -> PyTree:
        """The user's `[*batch, time, ...]` or `[time, *batch, ...]` to `[rows, time, ...]`."""
        if self.time_major:
            tree = jax.tree.map(lambda a: jnp.moveaxis(a, 0, self.batch_ndim), tree)
        return self.to_rows(tree)

    def from_steps(self, tree: PyTree) -> PyTree:
        tree = self.from_rows(tree)
        return jax.tree.map(lambda a: jnp.moveaxis(a, self.batch_ndim, 0), tree) if self.time_major else tree

    def real_steps(self) -> Array | None:
        """`[rows, time]`, True at steps that are neither padded nor masked. None if all are."""
        real = None if self.mask is None else self.to_steps(self.mask).astype(bool)
        if self.lengths is None:
            return real
        lengths = self.to_rows(self.lengths).astype(jnp.int32)
        within = jnp.arange(self.steps, dtype=jnp.int32)[None] < lengths[:, None]
        return within if real is None else real & within

    def restarts(self, reverse: bool) -> Array | None:
        """`[rows, time]`, True at each real step that lies beyond a boundary. None without boundaries.

        A boundary at a masked step counts for the next real one.
        """
        if not self.has_boundaries:
            return None
        travel = slice(None, None, -1 if reverse else 1)
        crossed, real = self._boundaries_before(reverse), self.real_steps()
        if real is None:
            return crossed[:, travel]
        real = real[:, travel]
        may_restart_at_first = self.resets is not None and not reverse
        if self.mask is None:  # the real steps lie together
            return (crossed & real & _delayed(real, may_restart_at_first))[:, travel]
        segment = jnp.cumsum(crossed, axis=1, dtype=jnp.int32)
        latest = jax.lax.cummax(jnp.where(real, segment, -1), axis=1)
        previous = _delayed(latest, -1)  # the segment of the real step before, or -1 at the first
        is_new = real & (segment > jnp.maximum(previous, 0))
        return (is_new if may_restart_at_first else is_new & (previous >= 0))[:, travel]

    def _boundaries_before(self, reverse: bool) -> Array:
        """`[rows, time]` in the order of travel, True where a boundary lies just before a step."""
        if self.resets is not None:
            resets = self.to_steps(self.resets).astype(bool)
            return _delayed(resets[:, ::-1], False) if reverse else resets
        ids = self.to_steps(self.segment_ids)[:, :: -1 if reverse else 1]
        return ids != jnp.concatenate([ids[:, :1], ids[:, :-1]], axis=1)

    def marks(self, reverse: bool, window: int | None) -> Marks:
        """`[rows, time]` each. A cut follows every `window` real steps of a sequence."""
        restarts = self.restarts(reverse)
        if window is None:
            return Marks(restarts, None)
        real = self.real_steps()
        if real is None:
            real = jnp.ones((self.rows, self.steps), bool)
        position = jax.lax.cumsum(real.astype(jnp.int32), 1, reverse) - 1
        if restarts is not None:
            position -= jax.lax.cummax(jnp.where(restarts, position, 0), 1, reverse)
        return Marks(restarts, real & (position > 0) & (position % min(window, 2**31 - 1) == 0))


def _delayed(a: Array, first: int) -> Array:
    return jnp.concatenate([jnp.full_like(a[:, :1], first), a[:, :-1]], axis=1)


def find_layout(
    xs: PyTree,
    *,
    lengths: Integers = None,
    mask: Integers = None,
    segment_ids: Integers = None,
    resets: Integers = None,
    batch_ndim: int | None = None,
    feature_ndim: int | None = None,
    time_major: bool = False,
) -> Layout:
    """Works out the axes of `xs`, and checks everything that describes them."""
    leaves = jax.tree.leaves(xs)
    shapes = [getattr(leaf, "shape", ()) for leaf in leaves]
    if not shapes or not all(shapes):
        raise ValueError(
            "xs must be an array [*batch, time, *features] or a pytree of such arrays, "
            f"got {len(leaves)} leaves of which not all have a time axis. Convert a list with `jnp.asarray`."
        )
    lengths, mask, segment_ids, resets = map(as_array, (lengths, mask, segment_ids, resets))
    if batch_ndim is None:
        batch_ndim = _infer_batch_ndim(leaves, lengths, [mask, segment_ids, resets], feature_ndim)
    leading = _batch_and_time(shapes, batch_ndim)
    batch_shape, steps = (leading[1:], leading[0]) if time_major else (leading[:-1], leading[-1])
    if lengths is not None:
        _check_lengths(lengths, batch_shape, steps)
    if mask is not None:
        _check_flags("mask", mask, leading, "at real steps")
    if resets is not None:
        _check_flags("resets", resets, leading, "where a sequence starts")
    if segment_ids is not None:
        if resets is not None:
            raise ValueError("segment_ids and resets both mark where sequences start, got both. Pass one.")
        segment_ids = _checked_ids(segment_ids, leading)
    return Layout(lengths, mask, segment_ids, resets, batch_shape, steps, bool(time_major))


def as_array(value: Integers) -> AnyArray | None:
    """Lists as NumPy arrays, whose values can be checked even under `jit`."""
    if value is None or isinstance(value, jax.Array):
        return value
    return jnp.asarray(value) if any(map(is_tracer, jax.tree.leaves(value))) else np.asarray(value)


def concrete(value: AnyArray) -> np.ndarray | None:
    """The values of an array, if this process can see them."""
    if is_tracer(value) or not getattr(value, "is_fully_addressable", True):
        return None
    return np.asarray(value)


def _infer_batch_ndim(
    leaves: Sequence[AnyArray],
    lengths: AnyArray | None,
    by_step: Sequence[AnyArray | None],
    feature_ndim: int | None,
) -> int:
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


def _batch_and_time(shapes: Sequence[tuple[int, ...]], batch_ndim: int) -> tuple[int, ...]:
    """The sizes of the leading axes, which all leaves share."""
    if not isinstance(batch_ndim, int | np.integer) or not 0 <= batch_ndim < min(map(len, shapes)):
        raise ValueError(
            f"xs must have {batch_ndim!r} batch axes and a time axis, but has shapes {shapes}. The batch "
            "axes are `batch_ndim` many, or those of lengths [*batch], or of a mask, segment_ids or resets "
            "[*batch, time]."
        )
    leading = shapes[0][: batch_ndim + 1]
    if len(shapes) > 1 and any(shape[: batch_ndim + 1] != leading for shape in shapes):
        raise ValueError(f"All leaves of xs must have the same batch and time axes, got shapes {shapes}.")
    return leading


def _check_lengths(lengths: AnyArray, batch_shape: tuple[int, ...], steps: int) -> None:
    _check_type("lengths", lengths, batch_shape, "one integer for each sequence", "iu")
    values = concrete(lengths)
    if values is not None and (wrong := (values < 0) | (values > steps)).any():
        raise ValueError(
            f"lengths must lie between 0 and the {steps} steps of xs, got {values[wrong][0]}. "
            "Pad xs to the longest sequence, or clip the lengths."
        )


def _check_flags(name: str, flags: AnyArray, shape: tuple[int, ...], where: str) -> None:
    _check_type(name, flags, shape, "one boolean for each step", "biuf")
    values = None if flags.dtype == bool else concrete(flags)
    if values is not None and (wrong := (values != 0) & (values != 1)).any():
        raise ValueError(f"{name} must be True or 1 {where}, else False or 0, got {values[wrong][0]}.")


def _checked_ids(ids: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    if ids.dtype == bool:
        raise ValueError(
            "segment_ids must hold one integer for each step, got booleans, which would start a sequence at "
            "each True and again after it. Pass flags that are True where a sequence starts as `resets=`."
        )
    _check_type("segment_ids", ids, shape, "one integer for each step", "iu")
    if isinstance(ids, np.ndarray) and ids.itemsize > 4:  # JAX would drop their high bits
        return np.unique(ids, return_inverse=True)[1].reshape(shape).astype(np.int32)
    return ids


def _check_type(name: str, array: AnyArray, shape: tuple[int, ...], meaning: str, kinds: str) -> None:
    kind = array.dtype.kind
    if kind == "V" and jnp.issubdtype(array.dtype, jnp.floating):  # bfloat16
        kind = "f"
    if array.shape != shape or (kind not in kinds and array.size):
        raise ValueError(
            f"{name} must hold {meaning} of xs, in shape {shape}; got {array.dtype} of shape {array.shape}. "
            "Check its type, and that xs is [*batch, time, *features] (or pass time_major=True)."
        )
