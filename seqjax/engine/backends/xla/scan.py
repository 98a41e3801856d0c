"""The recurrence as one `lax.scan`, which all tracks share."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from seqjax.engine import internals
from seqjax.engine.internals import Aval
from seqjax.engine.loop.contract import Loop
from seqjax.engine.loop.step import Inputs, Outputs
from seqjax.engine.tracing.jaxprs import avals

UNROLL = 4  # steps that share the kernels which count them and store their ys


def recur(loop: Loop, real: Array, inputs: Inputs[Array]) -> Outputs[Array]:
    """A `Recur` for any step and device."""
    tracks, rows, varying = loop.tracks, real.shape[2], internals.varying_axes([jax.typeof(real)])

    def on_row(shared: Sequence[Array], by_row: Sequence[Sequence[Array]]) -> Outputs[Array]:
        return loop.step(Inputs(shared, *by_row))

    on_all = jax.vmap(jax.vmap(on_row, (None, 0), axis_size=rows), axis_size=tracks)

    def one_step(carry: list[Array], now: tuple[Array, list[Array]]) -> tuple[list[Array], dict[str, Array]]:
        is_real, xs = now
        out = on_all(inputs.shared, (inputs.context, carry, xs))
        new_carry, ys, _ = jax.tree.map(lambda a: internals.vary(a, varying), out)
        if loop.ragged:
            new_carry = [where_real(is_real, new, old) for new, old in zip(new_carry, carry, strict=True)]
            ys = [where_real(is_real, y) for y in ys]
        return new_carry, _joined(ys)

    def time_first(a: Array) -> Array:
        return _aligned(loop.reverse, jnp.broadcast_to(a, (tracks, *a.shape[1:]))).swapaxes(0, 1)

    xs = jax.tree.map(time_first, (real, list(inputs.xs)))
    carry, joined = jax.lax.scan(one_step, list(inputs.carry), xs, reverse=all(loop.reverse), unroll=UNROLL)
    ys = _parted(joined, avals(loop.step.outputs.ys))
    return Outputs(carry, [_aligned(loop.reverse, y.swapaxes(0, 1)) for y in ys], [])


def where_real(real: Array, value: Array, otherwise: Array | None = None) -> Array:
    """`value` where its leading axes are `real`, and elsewhere `otherwise` or zero."""
    real = jnp.expand_dims(real, range(real.ndim, value.ndim))
    return jnp.where(real, value, jnp.zeros_like(value) if otherwise is None else otherwise)


def _joined(ys: Sequence[Array]) -> dict[str, Array]:
    """One `[G, B, features]` for each type, since a GPU launches a kernel for every array that it stores."""
    names = dict.fromkeys(y.dtype.name for y in ys)
    vectors = [jax.lax.collapse(y[..., None], 2) for y in ys]
    return {name: jnp.concatenate([v for v in vectors if v.dtype.name == name], 2) for name in names}


def _parted(joined: dict[str, Array], types: Sequence[Aval]) -> list[Array]:
    """Undoes `_joined` for all steps."""
    ys, rest = [], dict(joined)
    for aval in types:
        y, rest[aval.dtype.name] = jnp.split(rest[aval.dtype.name], [math.prod(aval.shape)], 3)
        ys.append(y.reshape(*y.shape[:3], *aval.shape))
    return ys


def _aligned(reverse: tuple[bool, ...], a: Array) -> Array:
    """Where tracks run in opposite directions, flips the reversed ones of `[G, T, ...]` in time."""
    if len(set(reverse)) == 1:
        return a
    return jnp.where(jnp.array(reverse).reshape(-1, *[1] * (a.ndim - 1)), a[:, ::-1], a)
