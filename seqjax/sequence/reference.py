"""`implementation="scan"`: `jax.lax.scan` over the masked step. It defines what every other one returns."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import Closure, internals


def where(flags: Array, chosen: Any, otherwise: Any) -> Any:
    """Selects between pytrees by flags over their leading axes."""
    return jax.tree.map(
        lambda a, b: jnp.where(jnp.expand_dims(flags, range(flags.ndim, a.ndim)), a, b), chosen, otherwise
    )


def zeros_like(tree: Any) -> Any:
    return jax.tree.map(jnp.zeros_like, tree)


def first_flagged(flags: Array, tree: Any, reverse: bool = False) -> Any:
    """Picks the first flagged item along the last axis of `flags`, or zeros if there is none.

    It is a masked sum rather than a gather, so a sharded batch is never collected on one device.
    """
    axis = flags.ndim - 1
    ranks = jax.lax.broadcasted_iota(jnp.int32, flags.shape, axis) * (-1 if reverse else 1)
    first = ranks == jnp.where(flags, ranks, flags.shape[axis]).min(
        axis, keepdims=True, initial=flags.shape[axis]
    )

    def pick(a: Array) -> Array:
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(pick(jax.random.key_data(a)), impl=jax.random.key_impl(a))
        return where(first, a, jnp.zeros_like(a)).sum(axis, dtype=a.dtype)

    return jax.tree.map(pick, tree)


def scan(
    step: Closure, carry: Any, xs: Any, real: Array | None, context: Any, reverse: bool
) -> tuple[Any, Any]:
    """Operands and results are pytrees of `[rows, time, ...]` or `[rows, ...]`."""
    if real is None:

        def body(carry: Any, x: Any) -> tuple[Any, Any]:
            return jax.vmap(step)(carry, x, context)

        carry, ys = jax.lax.scan(body, carry, _swap(xs), reverse=reverse)
        return carry, _swap(ys)

    # Discarding a padded step's result is not enough: its derivative may be NaN, and zero times NaN would
    # reach the weights. So padded steps run on a stand-in, the first real step of the batch. If there is no
    # real step at all, the weights get no gradient.
    stand_in = first_flagged(real.any(1), (carry, first_flagged(real, xs, reverse), context))
    stand_in = jax.lax.stop_gradient(jax.tree.map(lambda a: a[None], stand_in))
    guarded = step.with_shared(functools.partial(_gradient_if, real.any()))

    def masked_body(carry: Any, now: tuple[Array, Any]) -> tuple[Any, Any]:
        is_real, x = now
        new_carry, y = jax.vmap(guarded)(*where(is_real, (carry, x, context), stand_in))
        return where(is_real, (new_carry, y), (carry, zeros_like(y)))

    carry, ys = jax.lax.scan(masked_body, carry, _swap((real, xs)), reverse=reverse)
    return carry, _swap(ys)


def _swap(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.swapaxes(0, 1), tree)


def _gradient_if(flag: Array, a: Array) -> Array:
    aval = jax.typeof(a)
    keeps_type = internals.varying_axes([jax.typeof(flag)]) <= internals.varying_axes([aval])
    if keeps_type and isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact):
        return jnp.where(flag, a, jax.lax.stop_gradient(a))
    return a
