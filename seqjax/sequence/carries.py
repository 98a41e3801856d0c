"""The rules for a carry's structure and types, and for the `start` that stands in for it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from seqjax.engine import internals
from seqjax.engine.internals import Aval
from seqjax.sequence.layout import Layout, concrete
from seqjax.sequence.types import PyTree, Types

KEEP_ZEROS = {"broadcast_in_dim", "convert_element_type", "reshape", "copy", "pvary", "reshard"}


def is_key(a: ArrayLike | Aval) -> bool:
    return hasattr(a, "dtype") and jnp.issubdtype(a.dtype, jax.dtypes.prng_key)


def cast(a: ArrayLike, dtype: DTypeLike) -> Array:
    """`a` as an array of exactly this type, and not weakly so."""
    return a if jnp.issubdtype(dtype, jax.dtypes.extended) else jnp.asarray(a, dtype)  # type: ignore[return-value]


def at_least_float32(aval: Aval) -> Aval:
    if jnp.issubdtype(aval.dtype, jnp.floating) and aval.dtype.itemsize < 4:
        return aval.update(dtype=jnp.dtype(jnp.float32), weak_type=False)
    return aval


def widened(new: ArrayLike, old: Array) -> ArrayLike:
    """A floating carry leaf never narrows. Any other keeps its type, unless that was a Python number's."""
    dtype = jnp.result_type(new)
    if dtype == old.dtype:
        return new
    if jnp.issubdtype(old.dtype, jnp.inexact):
        with jax.numpy_dtype_promotion("standard"):
            return cast(new, jnp.result_type(new, old))
    if jax.typeof(old).weak_type:
        return new
    raise ValueError(
        f"The step must keep the type of a non-floating carry leaf, but turns {old.dtype} into {dtype}. "
        f"Pass that leaf as {dtype}, or cast it back in the step."
    )


def restructured(tree: PyTree, like: PyTree) -> PyTree:
    """The leaves of `tree` in the structure of `like`, since a plain tuple may stand for a named one."""
    return jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(tree))


def shaped_like(new: PyTree, carry: PyTree) -> PyTree:
    """`restructured`, after a check that a new carry matches the old."""
    new_shapes, old_shapes = ([*map(np.shape, jax.tree.leaves(tree))] for tree in (new, carry))
    if _outline(new) != _outline(carry) or new_shapes != old_shapes:
        raise ValueError(
            f"The carry must keep its structure and shapes, but on one row {_shapes(carry)} became "
            f"{_shapes(new)}. Pass a carry of shape [*batch, ...] that matches what the step returns."
        )
    return restructured(new, carry)


def check_batch_axes(name: str, tree: PyTree, layout: Layout) -> None:
    for leaf in jax.tree.leaves(tree):
        if np.shape(leaf)[: layout.batch_ndim] != layout.batch_shape:
            raise ValueError(
                f"The {name} must start with the batch axes of xs, {layout.batch_shape}, but a leaf "
                f"has shape {np.shape(leaf)}. Broadcast it, or pass `batch_ndim` if xs has other batch axes."
            )


def start_by_leaf(start: PyTree, carry_types: Types, layout: Layout) -> list[Array | None]:
    """The part of `start` for each leaf of the carry.

    A random key gets None and runs on: restarting it would give every sequence the same noise.
    """
    try:
        spread = _spread(start, carry_types)
    except ValueError:
        raise ValueError(
            f"start must have the structure of the carry, {_shapes(carry_types)} on one row, or one array "
            f"for a whole part of it; got {_shapes(start)}."
        ) from None
    pairs = zip(spread, jax.tree.leaves(carry_types), strict=True)
    return [None if is_key(aval) else _checked_start(leaf, aval, layout) for leaf, aval in pairs]


def carry_from_start(start: PyTree, layout: Layout) -> PyTree:
    """The first carry of a step that cannot tell its shapes: `start`, as the state of one row."""

    def for_every_row(leaf: ArrayLike) -> Array:
        shape = np.shape(leaf)
        if layout.batch_ndim and (is_key(leaf) or shape[: layout.batch_ndim] == layout.batch_shape):
            raise ValueError(
                f"With carry=None and no `initial_carry(x)` method, start must be the state of one row, "
                f"without keys; got a leaf of shape {shape} for the batch {layout.batch_shape}. Pass a carry."
            )
        return jnp.broadcast_to(leaf, (*layout.batch_shape, *shape))

    return jax.tree.map(for_every_row, start)


def is_known_zero(a: ArrayLike) -> bool:
    """Whether `a` is zeros whatever the program's inputs: concrete ones, or `jnp.zeros` under `jit`."""
    if not internals.is_tracer(a):
        values = concrete(a)  # type: ignore[arg-type]
        return values is not None and not values.any()
    # A tracer of `jit` holds either a literal or the equation that made it. Any other holds neither.
    if isinstance(atom := getattr(a, "val", None), internals.Literal):
        return is_known_zero(atom.val)
    maker = getattr(a, "parent", None)
    return maker is not None and maker.primitive.name in KEEP_ZEROS and is_known_zero(maker.in_tracers[0])


def _spread(start: PyTree, types: Types) -> list[Array]:
    if isinstance(start, tuple | list) and isinstance(types, tuple | list):
        return [leaf for part, its in zip(start, types, strict=True) for leaf in _spread(part, its)]
    leaves = jax.tree.leaves(jax.tree.broadcast(start, types))
    if len(leaves) != len(jax.tree.leaves(types)):
        raise ValueError("start lacks a part of the carry")
    return leaves


def _checked_start(leaf: Array, aval: Aval, layout: Layout) -> Array:
    shape, whole = np.shape(leaf), (*layout.batch_shape, *aval.shape)
    sizes = zip(shape[::-1], whole[::-1], strict=False)
    if len(shape) > len(whole) or any(size not in (1, full) for size, full in sizes):
        raise ValueError(
            f"start must broadcast against the carry, but has shape {shape} where the carry has {whole}. "
            "Pass the state of one row, or that of every row."
        )
    for kind in (jnp.inexact, jnp.complexfloating):
        is_lost = jnp.issubdtype(jnp.result_type(leaf), kind) and not jnp.issubdtype(aval.dtype, kind)
        if is_lost and not is_known_zero(leaf):
            raise ValueError(
                f"start must fit the type of the carry, but is {jnp.result_type(leaf)} where the carry is "
                f"{aval.dtype}. Give them one type."
            )
    return leaf


def _outline(tree: PyTree) -> object:
    """The structure of a pytree, in which tuples, named tuples and lists are alike."""
    return [_outline(item) for item in tree] if isinstance(tree, tuple | list) else jax.tree.structure(tree)


def _shapes(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda a: str(list(np.shape(a))), tree)
