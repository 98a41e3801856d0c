"""Rewrites the operations that no kernel has in terms of those that all have, once derivatives are taken.

Each rule is plain JAX on one row. It takes the equation and its arguments, and returns its results.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from seqjax.engine.internals import Equation
from seqjax.engine.loop import linalg
from seqjax.engine.loop.normalise import cumulative, traced_rule
from seqjax.engine.tracing.jaxprs import avals

MOST_COMPARISONS = 65_536  # of a sort or a scatter, which compare every place with every item
FEW_PLACES = 48  # up to which that is quicker than adding one item after the other


class Expansion(NamedTuple):
    rule: Callable[..., Sequence[Array]]
    applies: Callable[[Equation], bool] = lambda eqn: True


def expansion_of(eqn: Equation, _: Sequence[Equation] = ()) -> Any:
    """The closed jaxpr that takes the equation's place, if it has a rule."""
    return traced_rule(EXPANSIONS[eqn.primitive.name].rule, eqn) if can_expand(eqn) else None


def can_expand(eqn: Equation) -> bool:
    return eqn.primitive.name in EXPANSIONS and EXPANSIONS[eqn.primitive.name].applies(eqn)


def _arg_extreme(eqn: Equation, x: Array) -> list[Array]:
    """The first place of the extreme, or of a NaN."""
    (axis,) = eqn.params["axes"]
    extreme = (jnp.max if eqn.primitive.name == "argmax" else jnp.min)(x, axis, keepdims=True)
    places = lax.broadcasted_iota(np.int32, x.shape, axis)
    first = jnp.where((x == extreme) | (x != x), places, x.shape[axis] - 1).min(axis)
    return [first.astype(eqn.params["index_dtype"])]


def _order(keys: Sequence[Array]) -> Array:
    """The stable argsort along the last axis, by counting the items that come before each. NaN is last."""
    count = keys[0].shape[-1]
    places = jnp.arange(count, dtype=np.int32)
    precedes = places[:, None] < places
    for key in reversed(keys):
        a, b = key[..., :, None], key[..., None, :]
        is_less = (a < b) | ((b != b) & (a == a))
        precedes = is_less | (precedes & ((a == b) | ((a != a) & (b != b))))
    ranks = precedes.sum(-2, dtype=np.int32)
    return jnp.where(ranks[..., :, None] == places, places[:, None], 0).sum(-2, dtype=np.int32)


def _take(x: Array, places: Array) -> Array:
    return jnp.take_along_axis(x, places, -1, mode="promise_in_bounds")


def _sort(eqn: Equation, *operands: Array) -> list[Array]:
    axis = eqn.params["dimension"]
    moved = [jnp.moveaxis(x, axis, -1) for x in operands]
    order = _order(moved[: eqn.params["num_keys"]])
    return [jnp.moveaxis(_take(x, order), -1, axis) for x in moved]


def _top_k(eqn: Equation, x: Array) -> list[Array]:
    axis = eqn.params.get("axis", -1)
    x = jnp.moveaxis(x, axis, -1)
    order = x.shape[-1] - 1 - _order([x[..., ::-1]])[..., ::-1][..., : eqn.params["k"]]
    return [jnp.moveaxis(a, -1, axis) for a in (_take(x, order), order)]


def _is_short_sort(eqn: Equation) -> bool:
    x = avals(eqn.invars)[0]
    return x.size * x.shape[eqn.params.get("dimension", eqn.params.get("axis", -1))] <= MOST_COMPARISONS


def _widened(index: Array) -> Array:
    """In a type that holds the length of any axis."""
    return index.astype(np.int32) if index.dtype.itemsize < 4 else index


def _update_slice(eqn: Equation, x: Array, update: Array, *starts: Array) -> list[Array]:
    inside = jnp.array(True)
    for axis, (start, size) in enumerate(zip(starts, update.shape, strict=True)):
        if size < x.shape[axis]:
            places = jnp.arange(x.shape[axis], dtype=np.int32)
            places -= jnp.clip(_widened(start), 0, x.shape[axis] - size).astype(np.int32)
            inside &= lax.broadcast_in_dim((places >= 0) & (places < size), x.shape, [axis])
            update = jnp.take(update, places, axis, mode="clip") if size > 1 else update
    return [jnp.where(inside, update, x)]


def _scatter(eqn: Equation, x: Array, indices: Array, updates: Array) -> list[Array]:
    """Compares each index with every place, which keeps the work in vectors and free of conflicts."""
    numbers, name = eqn.params["dimension_numbers"], eqn.primitive.name
    whole = [
        a for a in range(x.ndim) if a not in (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    ]
    windows = dict(zip(whole, numbers.update_window_dims, strict=True))
    items = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    # All arrays below are [*items, *x.shape], or broadcast to that.
    updates = updates.transpose([*items, *windows.values()])
    updates = jnp.expand_dims(updates, [len(items) + axis for axis in range(x.ndim) if axis not in windows])
    indices = jnp.expand_dims(_widened(indices), range(len(items), len(items) + x.ndim))

    def along(axis: int, size: int) -> Array:
        return lax.broadcasted_iota(np.int32, [size if a == axis else 1 for a in range(updates.ndim)], axis)

    hits = jnp.ones([1] * updates.ndim, bool)
    for axis, item in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True):
        hits &= along(len(items) + axis, x.shape[axis]) == along(item, x.shape[axis])
    for position, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        start, last = indices[..., position], x.shape[axis] - updates.shape[len(items) + axis]
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            start = jnp.clip(start, 0, last)
        hits &= start == (along(len(items) + axis, last + 1).astype(start.dtype) if last else 0)

    over_items = range(len(items))
    if name == "scatter":  # of several updates of one place, the last wins
        order = jnp.arange(math.prod(updates.shape[: len(items)]), dtype=np.int32)
        ranks = jnp.where(hits, order.reshape(*updates.shape[: len(items)], *[1] * x.ndim), -1)
        last_rank = ranks.max(over_items)
        chosen = jnp.where(hits & (ranks == last_rank), updates, jnp.zeros((), x.dtype))
        return [jnp.where(last_rank >= 0, chosen.sum(over_items).astype(x.dtype), x)]
    if name == "scatter-add":
        return [x + jnp.where(hits, updates, jnp.zeros((), x.dtype)).sum(over_items).astype(x.dtype)]
    extreme = jnp.max if name == "scatter-max" else jnp.min
    return [extreme(jnp.stack([x, extreme(jnp.where(hits, updates, x), over_items)]), 0)]


def _is_small_scatter(eqn: Equation) -> bool:
    """It must also update whole slices: each axis is either indexed or covered, and not both."""
    if eqn.primitive.name == "scatter" and getattr(eqn.params["update_jaxpr"], "eqns", None):
        return False  # `.at[].apply`
    x, indices, updates = avals(eqn.invars)
    numbers = eqn.params["dimension_numbers"]
    left_out = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = dict(
        zip((a for a in range(x.ndim) if a not in left_out), numbers.update_window_dims, strict=True)
    )
    placed = (*numbers.scatter_dims_to_operand_dims, *numbers.operand_batching_dims)

    def fits(axis: int) -> bool:
        size = updates.shape[window[axis]] if axis in window else 1
        return size == x.shape[axis] or (size == 1 and axis in placed)

    return all(map(fits, range(x.ndim))) and x.size * math.prod(indices.shape[:-1]) <= MOST_COMPARISONS


def _spread_pad(eqn: Equation, x: Array, fill: Array) -> list[Array]:
    """Padding between the items, as in the gradient of a strided slice."""
    for axis, (_, _, gap) in enumerate(eqn.params["padding_config"]):
        if gap:
            spread = lax.collapse(jnp.stack([x, *[jnp.full_like(x, fill)] * gap], axis + 1), axis, axis + 2)
            x = lax.slice_in_dim(spread, 0, spread.shape[axis] - gap, axis=axis)
    return [lax.pad(x, fill, [(low, high, 0) for low, high, _ in eqn.params["padding_config"]])]


def _tile(eqn: Equation, x: Array) -> list[Array]:
    pairs = list(zip(eqn.params["reps"], x.shape, strict=True))
    repeated = lax.broadcast_in_dim(x, [n for pair in pairs for n in pair], range(1, 2 * x.ndim, 2))
    return [repeated.reshape([count * size for count, size in pairs])]


def _is_small_matrix(eqn: Equation) -> bool:
    return max(avals(eqn.invars)[0].shape[-2:]) <= linalg.LARGEST


def _on_each_matrix(rule: Callable[..., Any]) -> Callable[..., Sequence[Array]]:
    def on_each(eqn: Equation, *args: Array) -> Sequence[Array]:
        def on_one(*matrices: Array) -> Any:
            return rule(*matrices, **eqn.params)

        for _ in args[0].shape[:-2]:
            on_one = jax.vmap(on_one)
        return jax.tree.leaves(on_one(*args))

    return on_each


EXPANSIONS = {
    "argmax": Expansion(_arg_extreme),
    "argmin": Expansion(_arg_extreme),
    "cumsum": Expansion(cumulative),
    "sort": Expansion(_sort, _is_short_sort),
    "top_k": Expansion(_top_k, _is_short_sort),
    "dynamic_update_slice": Expansion(_update_slice),
    **{f"scatter{op}": Expansion(_scatter, _is_small_scatter) for op in ("", "-max", "-min")},
    "scatter-add": Expansion(
        _scatter, lambda eqn: avals(eqn.invars)[0].size <= FEW_PLACES and _is_small_scatter(eqn)
    ),
    "pad": Expansion(_spread_pad, lambda eqn: any(gap for _, _, gap in eqn.params["padding_config"])),
    "tile": Expansion(_tile),
    "cholesky": Expansion(_on_each_matrix(linalg.cholesky), _is_small_matrix),
    "lu": Expansion(_on_each_matrix(linalg.lu), _is_small_matrix),
    "triangular_solve": Expansion(_on_each_matrix(linalg.triangular_solve), _is_small_matrix),
}
