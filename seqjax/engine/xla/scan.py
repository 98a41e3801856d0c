"""The recurrence as one `lax.scan`, which all tracks share."""

import os
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.loop import Loop
from seqjax.engine.step import Inputs, Outputs

UNROLL = 4


def recur(loop: Loop, real: Array, inputs: Inputs) -> Outputs:
    """A `Recur`."""
    tracks, rows, varying = loop.tracks, real.shape[2], internals.varying_axes([jax.typeof(real)])

    def on_row(shared: Sequence[Array], by_row: Sequence[Sequence[Array]]) -> Outputs:
        return loop.step(Inputs(shared, *by_row))

    on_all = jax.vmap(jax.vmap(on_row, (None, 0), axis_size=rows), axis_size=tracks)

    def one_step(carry: list[Array], now: tuple[Array, list[Array]]) -> tuple[list[Array], list[Array]]:
        is_real, xs = now
        out = on_all(inputs.shared, (inputs.context, carry, xs))
        new_carry, ys, _ = jax.tree.map(lambda a: internals.vary(a, varying), out)
        if loop.ragged:
            new_carry = [where_real(is_real, new, old) for new, old in zip(new_carry, carry, strict=True)]
            ys = [where_real(is_real, y) for y in ys]
        if os.environ.get("PACK"):
            ys = [jnp.concatenate(ys, -1)]
        return new_carry, ys

    def time_first(a: Array) -> Array:
        return _aligned(loop.reverse, jnp.broadcast_to(a, (tracks, *a.shape[1:]))).swapaxes(0, 1)

    xs = jax.tree.map(time_first, (real, list(inputs.xs)))
    carry, ys = jax.lax.scan(
        one_step,
        list(inputs.carry),
        xs,
        reverse=all(loop.reverse),
        unroll=int(os.environ.get("UNROLL", UNROLL)),
    )
    if os.environ.get("PACK"):
        import numpy as np

        ys = jnp.split(ys[0], np.cumsum([v.aval.size for v in loop.step.outputs.ys])[:-1], -1)
    return Outputs(carry, [_aligned(loop.reverse, y.swapaxes(0, 1)) for y in ys], [])


def where_real(real: Array, value: Array, otherwise: Array | None = None) -> Array:
    """`value` where its leading axes are `real`, and elsewhere `otherwise` or zero."""
    real = jnp.expand_dims(real, range(real.ndim, value.ndim))
    return jnp.where(real, value, jnp.zeros_like(value) if otherwise is None else otherwise)


def _aligned(reverse: tuple[bool, ...], a: Array) -> Array:
    """Where tracks run in opposite directions, flips the reversed ones of `[G, T, ...]` in time."""
    if len(set(reverse)) == 1:
        return a
    return jnp.where(jnp.array(reverse).reshape(-1, *[1] * (a.ndim - 1)), a[:, ::-1], a)
