"""`implementation="scan"`: `jax.lax.scan` over the masked step. It defines what every other one returns."""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.tracing.closure import Closure, PyTree

Tree = TypeVar("Tree")


def where(flags: Array, chosen: Tree, otherwise: Tree) -> Tree:
    """Selects between pytrees by flags over their leading axes."""

    def select(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(flags, range(flags.ndim, a.ndim)), a, b)

    return jax.tree.map(select, chosen, otherwise)


def zeros_like(tree: Tree) -> Tree:
    return jax.tree.map(jnp.zeros_like, tree)


def first_flagged(flags: Array, tree: Tree, reverse: bool = False) -> Tree:
    """Picks the first flagged item along the last axis of `flags`, or zeros if there is none.

    It is a masked sum rather than a gather, so a sharded batch is never collected on one device.
    """
    axis = flags.ndim - 1
    ranks = jax.lax.broadcasted_iota(jnp.int32, flags.shape, axis) * (-1 if reverse else 1)
    beyond = flags.shape[axis]
    lowest = jnp.where(flags, ranks, beyond).min(axis, keepdims=True, initial=beyond)
    first = flags & (ranks == lowest)

    def pick(a: Array) -> Array:
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(pick(jax.random.key_data(a)), impl=jax.random.key_impl(a))
        return where(first, a, jnp.zeros_like(a)).sum(axis, dtype=a.dtype)

    return jax.tree.map(pick, tree)


def scan(
    step: Closure, carry: PyTree, xs: PyTree, real: Array | None, context: PyTree, reverse: bool
) -> tuple[PyTree, PyTree]:
    """Operands and results are pytrees of `[rows, time, ...]` or `[rows, ...]`."""
    if real is None:
        every_row = jax.vmap(step.with_shared(lambda a: a))
        carry, ys = jax.lax.scan(
            lambda carry, x: every_row(carry, x, context), carry, _swap_rows_and_time(xs), reverse=reverse
        )
        return carry, _swap_rows_and_time(ys)

    first_arguments = carry, first_flagged(real, xs, reverse), context
    real_rows = _on_real_rows(step, real.any(1), first_arguments)

    def masked_step(carry: PyTree, now: tuple[Array, PyTree]) -> tuple[PyTree, PyTree]:
        is_real, x = now
        new_carry, y = real_rows(is_real, carry, x, context)
        return where(is_real, (new_carry, y), (carry, zeros_like(y)))

    carry, ys = jax.lax.scan(masked_step, carry, _swap_rows_and_time((real, xs)), reverse=reverse)
    return carry, _swap_rows_and_time(ys)


def initial_carry(start: Closure, first: PyTree, has_steps: Array | None) -> PyTree:
    """`start` of each row's first real input.

    An empty row's input is zeros. If `start` makes nothing finite of them, its carry is zeros too.
    """
    if has_steps is None or not start.reads_arguments:
        return jax.vmap(start)(first)
    tried = jax.tree.leaves(jax.lax.stop_gradient(jax.vmap(start)(first)))
    finite = (jnp.isfinite(a).all(range(1, a.ndim)) for a in tried if jnp.issubdtype(a.dtype, jnp.inexact))
    usable = has_steps | functools.reduce(jnp.logical_and, finite, jnp.ones_like(has_steps))
    carry = _on_real_rows(start, usable, (first,))(usable, first)
    return where(usable, carry, zeros_like(carry))


def at_real_steps(fun: Closure, real: Array | None, *args: PyTree) -> PyTree:
    """Maps `fun` over `[rows, time, ...]` all at once. At padding it gives zeros, and no gradient."""
    if real is None:
        return jax.vmap(jax.vmap(fun))(*args)
    flags, args = jax.tree.map(lambda a: jax.lax.collapse(a, 0, 2), (real, args))
    results = _on_real_rows(fun, flags, args)(flags, *args)
    results = where(flags, results, zeros_like(results))
    return jax.tree.map(lambda a: a.reshape(*real.shape, *a.shape[1:]), results)


def _on_real_rows(fun: Closure, has_sample: Array, samples: tuple[PyTree, ...]) -> Callable[..., PyTree]:
    """Maps `fun` over rows, as `(is_real, *args) -> results`. The other rows' results are to be discarded.

    Discarding is not enough, since their derivative may be NaN, and zero times NaN would reach the weights.
    So those rows run on a stand-in: the first of `samples` that is real. If none is, weights get no gradient.
    """
    stand_in = jax.tree.map(lambda a: jax.lax.stop_gradient(a[None]), first_flagged(has_sample, samples))
    guarded = jax.vmap(fun.with_shared(functools.partial(_gradient_if, has_sample.any())))
    return lambda is_real, *args: guarded(*where(is_real, args, stand_in))


def _swap_rows_and_time(tree: Tree) -> Tree:
    return jax.tree.map(lambda a: a.swapaxes(0, 1), tree)


def _gradient_if(flag: Array, a: Array) -> Array:
    """`a`, through which a gradient passes only if `flag` is set."""
    aval = jax.typeof(a)
    keeps_type = internals.varying_axes([jax.typeof(flag)]) <= internals.varying_axes([aval])
    if keeps_type and isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact):
        return jnp.where(flag, a, jax.lax.stop_gradient(a))
    return a
